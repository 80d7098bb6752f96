import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
import xarray as xr
from transformers import Trainer, TrainingArguments

import workbench as wb
from tests.tiny import random_ids, tiny_model
from workbench.runs.statistics import BINS, Summary


def norms():
    forward = wb.Hook("post_mlp", lambda x, ctx: ctx.log(norm=x.norm()))
    backward = wb.Hook("post_mlp", lambda grad, ctx: ctx.log(grad=grad.norm()), backward=True)
    return wb.PrecomputeContext(hooks=[forward, backward, wb.Hook("logits", lambda x, ctx: ctx.log(top=x.amax(-1)))])


def train(model, optimizer, steps, accumulation=1, after_backward=lambda step: None):
    for step in steps:
        for part in range(accumulation):
            ids = random_ids(2, 6 + part, seed=10 * step + part)
            model(ids, labels=ids).loss.backward()
        after_backward(step)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            model(ids)  # an evaluation, which is no part of any step


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_watch_equals_plain_torch_under_accumulation_and_checkpointing(run, reentrant):
    model = tiny_model("llama").train()
    plain, seen, expected = copy.deepcopy(model), [], {}
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with run.watch(model, optimizer, norms(), every=2, histograms=True):
        train(model, optimizer, range(4), accumulation=2)

    block = plain.model.layers[1]
    block.register_forward_hook(lambda _, __, x: seen.append(x) or x.retain_grad() if x.requires_grad else None)

    def note(step):
        expected[step] = {
            "norm": [x.norm().item() for x in seen[-2:]],
            "grad": [x.grad.norm().item() for x in seen[-2:]],
        }
        for name, tensors in {
            "activations": seen[-2:],
            "weights": list(block.parameters()),
            "gradients": [weight.grad for weight in block.parameters()],
        }.items():
            values = torch.cat([x.detach().flatten() for x in tensors]).double().numpy()
            found = {"mean": values.mean(), "std": values.std(), "max": values.max(), "norm": np.linalg.norm(values)}
            expected[step] |= {f"{name}/{key}": value for key, value in found.items()}

    train(plain, torch.optim.SGD(plain.parameters(), 0.1), range(4), 2, note)
    history = run.history()
    assert history["step"].values.tolist() == [0, 2]
    for step in (0, 2):
        for name, value in expected[step].items():
            np.testing.assert_allclose(history[name].sel(step=step, layer=1), value, 1e-4, 1e-7, err_msg=name)
    assert history["top"].notnull().sum("top_dim1").values.tolist() == [[[6, 6], [7, 7]]] * 2
    assert (history["activations/histogram"].sum("bin") == 2 * 13 * 64).all()
    assert "model.embed_tokens" in history["weights/outside/std"]["module"]
    assert wb.views.histogram_over_time(history["weights/histogram"].sel(layer=0)).axes[0].get_xlabel() == "step"
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert "forward" not in vars(model)


def test_histograms_equal_numpys():
    values = torch.randn(600_000) * torch.logspace(-6, 3, 600_000)
    summary = Summary(with_histogram=True)
    summary.add(values)
    summary.add(torch.tensor([0.0, -1e-20]))
    edges = np.sort([scale * 2.0**power for power in range(-30, 17) for scale in (1, 1.5)] + [2.0**17])
    up, down = (np.histogram(side[side > 0], edges)[0] for side in (values.numpy(), -values.numpy()))
    zeros = 2 + int((values.abs() < edges[0]).sum())
    assert summary.values()["histogram"].tolist() == [*down[::-1], zeros, *up]
    assert BINS[len(BINS) // 2] == 0


def test_padding_is_left_out_and_one_log_a_step_has_no_repeat_dim(run):
    model, ids = tiny_model("llama"), random_ids(1, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with run.watch(model, optimizer, norms(), every=1, stats=["activations", "query_states"]):
        for length in (5, 8):
            model(ids[:, :length], attention_mask=(torch.arange(length) < 5)[None]).logits.sum().backward()
            optimizer.step()
    history = run.history()
    assert history["norm"].dims == ("step", "layer")
    for name in ("activations/std", "query_states/max"):
        xr.testing.assert_allclose(*(history[name].isel(step=step, drop=True) for step in (0, 1)))


@pytest.mark.parametrize("where", ["activations", "gradients"])
def test_the_first_nan_is_marked_between_recorded_steps(run, where):
    model = tiny_model("llama")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    spoil = wb.Hook(
        "post_act", lambda x, ctx: x / 0 if watcher.step == 3 else None, layers=2, backward=where == "gradients"
    )
    with pytest.warns(UserWarning, match="Step 3"), run.watch(model, optimizer, spoil, every=10) as watcher:
        train(model, optimizer, range(6))
    assert run.first_non_finite == {"step": 3, "layer": 2, "where": where}


def train_scaled(model, optimizer, scaler, overflows, passes, unscale=False):
    """A pass whose number is in `overflows` has infinite gradients. Its batch is used again, as if it had not been."""
    for number in range(passes):
        ids = random_ids(2, 6, seed=sum(earlier not in overflows for earlier in range(number)))
        scaler.scale(model(ids, labels=ids).loss * (torch.inf if number in overflows else 1)).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@pytest.mark.parametrize(("fused", "unscale"), [(True, False), (True, True), (False, False)])
def test_a_scalers_overflows_are_no_steps_and_its_scale_is_not_in_the_statistics(run, fused, unscale):
    model = tiny_model("llama")
    plain, expected = copy.deepcopy(model), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
    with run.watch(model, optimizer, every=1, stats="gradients"):
        train_scaled(model, optimizer, torch.amp.GradScaler("cpu"), {0, 1, 3}, 6, unscale)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for step in range(3):
        ids = random_ids(2, 6, seed=step)
        plain(ids, labels=ids).loss.backward()
        expected.append(torch.cat([weight.grad.flatten() for weight in plain.model.layers[1].parameters()]).norm())
        optimizer.step()
        optimizer.zero_grad()
    assert run.first_non_finite is None
    assert run.history()["step"].values.tolist() == [0, 1, 2]
    np.testing.assert_allclose(run.history()["gradients/norm"].sel(layer=1), expected, 1e-4)


@pytest.mark.parametrize("fused", [True, False])
def test_a_real_nan_is_marked_while_a_scaler_skips_every_step(run, fused):
    model = tiny_model("llama")
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    spoil = wb.Hook("post_act", lambda x, ctx: x / 0 if watcher.step == 2 else None, layers=2)
    with run.watch(model, optimizer, spoil) as watcher:
        with pytest.warns(UserWarning, match="Step 2"):
            train_scaled(model, optimizer, torch.amp.GradScaler("cpu"), {0}, 5)
        assert run.first_non_finite == {"step": 2, "layer": 2, "where": "activations"}


def test_gradients_that_no_scale_makes_finite_are_marked(run):
    model = tiny_model("llama")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with pytest.warns(UserWarning, match="Step 1"), run.watch(model, optimizer):
        train_scaled(model, optimizer, torch.amp.GradScaler("cpu", init_scale=2), range(1, 4), 4)
    assert run.first_non_finite == {"step": 1, "layer": 3, "where": "gradients"}


def test_steps_go_on_after_a_resume_on_any_module():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters())

    def session(optimizer, **options):
        with wb.Run({}, resume=True) as run, run.watch(model, optimizer, every=2, stats="weights", **options):
            for _ in range(3):
                model(torch.ones(2)).sum().backward()
                optimizer.step()
        return run.history()["step"].values.tolist()

    assert [session(optimizer), session(optimizer)] == [[0, 2], [0, 2, 4]]
    with pytest.raises(ValueError, match="start="):
        session(torch.optim.SGD(model.parameters()))
    assert session(torch.optim.SGD(model.parameters()), start=1) == [0, 2]


def trainer_for(model, run, pctx):
    rows = [{"input_ids": ids, "labels": ids} for ids in random_ids(16, 6)]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 1, "max_steps": 4}
    arguments = TrainingArguments("out", save_strategy="no", use_cpu=True, disable_tqdm=True, **options)
    return Trainer(model, arguments, train_dataset=rows, callbacks=[run.callback(pctx, every=2, stats=True)])


def test_the_trainer_callback_lines_up_with_the_trainers_log(run):
    trainer = trainer_for(tiny_model("llama"), run, norms())
    trainer.train()
    losses = {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}
    assert run.history("loss")["loss"].to_series().to_dict() == losses
    assert run.history("norm")["norm"].sizes == {"step": 2, "layer": 4, "repeat": 2}
    assert run.history("gradients/norm")["step"].values.tolist() == [2, 4]
    assert "forward" not in vars(trainer.model)


def test_an_interrupted_trainer_leaves_no_hook_behind(run):
    def interrupt(x, ctx):
        raise KeyboardInterrupt

    model = tiny_model("llama")
    with pytest.raises(KeyboardInterrupt), warnings.catch_warnings(action="ignore"):
        trainer_for(model, run, wb.Hook("post_mlp", interrupt)).train()
    assert model(random_ids(1, 3)).logits.isfinite().all()
    assert "forward" not in vars(model)


def test_an_evaluation_before_resumed_training_hides_nothing():
    with wb.Run({}) as run:
        for step in range(1, 4):
            run.log(step, loss=1.0)
    with wb.Run({}, resume=True) as run:
        trainer = trainer_for(tiny_model("llama"), run, None)
        loss = trainer.evaluate(trainer.train_dataset)["eval_loss"]
        assert run.history("loss").sizes["step"] == 3
        assert run.history("eval_loss")["eval_loss"].to_series().to_dict() == {0: loss}
        trainer.train()
    assert run.history("loss").sizes["step"] == 4


def test_a_closure_is_watched_and_unwatched_steps_count(run):
    model = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False))
    optimizer = torch.optim.Adam(model.parameters())

    def closure():
        optimizer.zero_grad()
        model(torch.tensor([3.0, 4.0])).sum().backward()

    with run.watch(model, optimizer, every=1, stats="gradients"):
        optimizer.step(closure)
    optimizer.step(closure)
    with run.watch(model, optimizer, every=1, stats="gradients"):
        optimizer.step(closure=closure)
    assert run.history()["gradients/outside/norm"].sel(module="0").to_series().to_dict() == {0: 5, 2: 5}


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_watched_model_can_be_copied_and_the_copy_is_not_watched(run, copied):
    model, ids = tiny_model("llama"), random_ids(1, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with run.watch(model, optimizer, norms(), every=1, stats="activations"):
        logits = model(ids).logits
        best = copied(model)
        best(random_ids(1, 7))
        logits.sum().backward()
        optimizer.step()
    assert run.history()["norm"].dims == ("step", "layer")
    torch.testing.assert_close(best(ids).logits, logits)


def test_a_loop_may_call_the_base_model(run):
    model = tiny_model("llama")
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with run.watch(model, optimizer, every=1, stats="activations"):
        model.model(random_ids(1, 4)).last_hidden_state.sum().backward()
        optimizer.step()
    assert run.history()["activations/std"].shape == (1, 4)
