import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb


def session(*entries, root="runs"):
    with wb.Run({}, root, resume=True) as run:
        for step, values in entries:
            run.log(step, values)
    return run


def steps(run, name):
    return run.history(name)["step"].values.tolist()


def test_a_resume_hides_the_abandoned_steps_and_keeps_them():
    session(*((step, {"loss": step, "old": 1}) for step in range(10)))
    run = session((6, {"loss": 60, "old": 1}), (2, {"accuracy": 0.5}))  # with a late evaluation of an early checkpoint
    assert run.history()["loss"].values.tolist() == [0, 1, 2, 3, 4, 5, 60]
    assert run.history("old").sizes["step"] == 7
    records = run.records("loss")
    assert records.values.tolist() == [*range(10), 60]
    assert records["step"][records["hidden"]].values.tolist() == [6, 7, 8, 9]
    assert (run.attempt, wb.Run({}).attempt, run.info["last"]["loss"]) == (0, 1, 60)


@pytest.mark.parametrize("name", ["accuracy", "val_loss"])
def test_an_evaluation_that_training_logged_at_every_step_hides_nothing(name):
    session((0, {name: 0}), *((step, {name: step, "loss": step}) for step in range(1, 5)))
    run = session((2, {name: 20}))
    assert (steps(run, "loss"), run.history()[name].values.tolist()) == ([1, 2, 3, 4], [0, 1, 20, 3, 4])


def test_evaluations_at_more_steps_than_training_logged_hide_no_training():
    session((0, {"reward": 1}), (9, {"reward": 2}))
    for _ in range(2):
        run = session(*((step, {"score": step}) for step in range(10)))
    assert steps(run, "reward") == [0, 9]


def each(steps, *names):
    return [(step, dict.fromkeys(names, 1)) for step in steps]


@pytest.mark.parametrize(
    ("training", "evaluation"),
    [
        (each(range(1, 20), "nll", "epoch"), each([0, 1], "val_nll", "epoch")),
        (each([0], "val_nll", "epoch") + each(range(1, 20), "nll", "epoch"), each([0], "val_nll", "epoch")),
        (each(range(20), "nll") + each(range(20), "epoch"), each([0, 5, 10], "epoch")),
        (each(range(10), "loss") + each(range(50), "correct"), each(range(50), "correct")),
        (each(range(20), "reward") + each(range(20), "held", "probe_loss"), each([5], "probe_loss")),
        (each([10, 20], "loss", "epoch") + each(range(2, 21, 2), "score", "epoch"), each([2], "score", "epoch")),
        (each(range(20), "a") + each(range(0, 20, 4), "b"), each([0, 4, 8], "b")),
        (each([9], "loss"), each([0, 5], "score")),
    ],
)
def test_an_evaluation_hides_no_step_of_any_series(training, evaluation):
    session(*training)
    for _ in range(2):
        run = session(*evaluation)
        shown = {(step, name) for name in run.series for step in steps(run, name)}
        assert shown == {(step, name) for step, values in training + evaluation for name in values}


def test_each_series_is_cut_when_the_resumed_training_comes_to_it():
    mark = {"non_finite/layer": 0, "non_finite/where": "gradients"}
    session(*each(range(40), "loss"), *each(range(0, 40, 10), "val"), *each([39], "final"), (18, mark))
    with wb.Run({}, resume=True) as run:
        for step in range(15, 18):
            run.log(step, loss=2)
        assert (steps(run, "loss"), steps(run, "val")) == (list(range(18)), [0, 10, 20, 30])
        assert run.first_non_finite is None
        run.log(20, val=2)
        assert (steps(run, "val"), steps(run, "final"), run.info["step"]) == ([0, 10, 20], [], 20)


def test_a_second_phase_with_a_loss_of_its_own_is_resumed():
    session(*each(range(20), "pretrain/loss"), *each(range(20, 30), "tune/loss"))
    run = session(*each([22, 23, 24], "tune/loss"))
    assert (steps(run, "pretrain/loss"), steps(run, "tune/loss")) == (list(range(20)), list(range(20, 25)))


@given(st.lists(st.lists(st.tuples(st.integers(0, 12), st.floats(allow_nan=False) | st.integers(0, 9)), max_size=8)))
def test_one_series_equals_a_dict(sessions):
    expected = {}
    with tempfile.TemporaryDirectory() as root:
        for entries in sessions[:4]:
            start = min((step for step, _ in entries if len(expected) > 1), default=99)
            expected = {step: value for step, value in expected.items() if step < start} | dict(entries)
            with wb.Run({}, root, resume=True) as run:
                for count, (step, value) in enumerate(entries, 1):
                    run.log(step, x=value)
                    if count % 2 == 0:  # so that a session has sealed segments too
                        run.writer.next_journal()
                assert (run.history()["x"].to_series().to_dict() if expected else {}) == expected


evaluations = st.lists(st.tuples(st.integers(0, 30), st.sampled_from(["probe", "val_loss", "test"])), max_size=1)
sessions = st.tuples(evaluations, st.none() | st.tuples(st.integers(0, 15), st.integers(3, 6)), evaluations)


@given(st.sampled_from(["loss", "reward"]), st.lists(sessions, min_size=1, max_size=3))
def test_all_views_equal_an_oracle_that_is_told_which_sessions_train(main, later):
    """A session evaluates, may train for some steps from a checkpoint, and evaluates again.

    Evaluations beyond a checkpoint may stay or go, so the oracle follows the run in that.
    """
    shown, logged = {}, []
    with tempfile.TemporaryDirectory() as root:
        for before, training, after in [([], (0, 12), []), *later]:
            entries, doubtful = list(before), set()
            if training:
                start, length = training
                start = min(start, max((step for step, name in shown if name == main), default=2) - 2)
                doubtful = {number for (step, name), number in shown.items() if step >= start}
                shown = {key: value for key, value in shown.items() if key[0] < start or key[1] not in (main, "lr")}
                for step in range(start, start + length):
                    entries += [(step, name) for name in [main, "lr"] + ["probe"] * (step % 4 == 0)]
            numbered = list(enumerate(entries + after, len(logged)))
            logged += numbered
            shown |= {key: number for number, key in numbered}
            run = session(*((step, {name: number}) for number, (step, name) in numbered), root=root)
            visible = set(run.history().to_dataarray().values.ravel())
            shown = {key: number for key, number in shown.items() if number in visible or number not in doubtful}
        row, together = wb.list_runs(root).iloc[0], wb.histories(root).isel(run=0)
        assert set(run.history()) == set(together) == set(run.info["last"]) == {name for _, name in shown}
        assert run.info["step"] == row["step"] == max(step for step, _ in shown)
        for name in together:
            expected = {step: number for (step, own), number in shown.items() if own == name}
            assert run.history(name)[name].to_series().to_dict() == expected
            assert together[name].to_series().dropna().to_dict() == expected
            assert run.info["last"][name] == row[name] == expected[max(expected)]
            records = run.records(name)
            assert records.values.tolist() == [number for number, (_, own) in logged if own == name]
            assert set(records[~records["hidden"]].values) == set(expected.values())
