from hypothesis import given
from hypothesis import strategies as st

from workbench_widgets.settings import column, differing, run_names

LONG = "Answer as briefly as you can, and be polite. " * 3
VALUES = st.one_of(
    st.sampled_from([None, "None", "", " ", 1, "1", 1.0, True, float("nan"), 0.1 + 0.2, 0.3, 1234567, 1234568]),
    st.floats(),
    st.builds("{}{}{}".format, st.sampled_from(["", "a", LONG]), st.sampled_from([LONG, "x"]), st.integers(0, 2)),
    st.lists(st.integers(0, 1), min_size=20, max_size=22),
)


@given(st.lists(VALUES, min_size=2, max_size=12), st.sampled_from([5, 17]))
def test_values_read_alike_only_if_they_are_alike(values, digits):
    *texts, absent = column([*({"key": value} for value in values), {}], "key", digits)
    assert (absent, all(map(str.strip, texts))) == ("", True)
    assert len(set(texts)) == len(set(map(repr, values))) == len(set(zip(texts, map(repr, values), strict=True)))


@given(st.lists(st.dictionaries(st.sampled_from("abcdef"), st.sampled_from([0, 1, None])), max_size=20))
def test_each_run_has_a_name_of_its_own(rows):
    assert len(set(run_names(rows, ["same/0"] * len(rows)))) == len(rows)


def test_names_have_the_settings_that_it_takes():
    rows = [{"a": a, "b": a, "c": a, "d": a, "seed": seed, "gap": float("nan")} for a, seed in ((0, 7), (0, 8), (1, 7))]
    assert differing(rows) == ["a", "b", "c", "d", "seed"]
    assert run_names([*rows, rows[2]], ["x/0", "y/0", "z/0", "z/1"]) == [
        "a=0, b=0, c=0, seed=7",
        "a=0, b=0, c=0, seed=8",
        "a=1, b=1, c=1, attempt 0",
        "a=1, b=1, c=1, attempt 1",
    ]
    assert column([{"loss": 1 / 3}, {"loss": 2.0}], "loss", 5) == ["0.33333", "2.0"]
