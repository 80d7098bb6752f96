import importlib
import sys
from collections import deque

import numpy as np
import pytest
import torch
import xarray as xr

import workbench as wb
from tests.tiny import random_ids

IDS = random_ids(12, 10)
SCALE, SEEN = 1.0, []
CELL = """
class Coder(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()
coder, direction = Coder(64, 64), acts["post_mlp"].mean("token")
functions = [
    lambda x, ctx: coder(x) if Coder else x,
    lambda x, ctx: x + torch.tensor(table["strength"].values[ctx.samples.numpy()].astype("f"))[:, None, None],
    lambda x, ctx: x * len(table.loc[3, "text"]) / len(table.values),
    lambda x, ctx: x + torch.tensor(acts["post_mlp"].sel(layer=0).mean("token").values),
    lambda x, ctx: x + torch.tensor(acts["post_mlp"].values[0, 0] + acts.wb.select(sample=1)["post_mlp"].values[0, 0]),
    lambda x, ctx: x + torch.tensor(direction.sel(layer=0).values),
]
"""


def logits(model, **options):
    return wb.capture(model, IDS, "logits", batch_tokens=20, **options)


def scale(x, ctx):
    return x * SCALE


def test_attached_and_passed_hooks_hold_on_workers_in_their_order(client, model, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 3.0)
    reference = wb.capture(model, IDS, "mlp_residual", to=tmp_path)
    attached = wb.PrecomputeContext(hooks=wb.Hook("post_attn", scale))
    passed = [
        wb.steer("post_attn", torch.ones(64), strength=np.arange(12)),
        wb.ablate("mlp_residual", layers=0, method="mean", reference=reference),
        wb.Hook("model.norm", lambda x, ctx: x + model.lm_head.weight[5]),
    ]
    with attached.attach(model):
        for hooks in (passed, attached):
            xr.testing.assert_allclose(logits(model, hooks=hooks, client=client), logits(model, hooks=hooks), atol=1e-4)


def test_a_module_of_the_users_goes_as_it_is_now(client, model, tmp_path, monkeypatch):
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / "settings.py").write_text("import study\nSCALE = 1.0\ndef scaled(x): return x * SCALE")
    monkeypatch.syspath_prepend(tmp_path)
    client.run(lambda: sys.path.append(str(tmp_path)))
    importlib.import_module("study.settings").SCALE = 3.0
    study = sys.modules["study"]
    hook = wb.Hook("post_attn", lambda x, _: study.settings.scaled(x) + study.settings.SCALE)
    xr.testing.assert_allclose(logits(model, hooks=hook, client=client), logits(model, hooks=hook), atol=1e-4)


def test_a_notebooks_hook_may_read_tables_stores_and_objects(client, model, tmp_path):
    (tmp_path / "prompts.csv").write_text("text,strength\n" + "".join(f"p{n},{n}\n" for n in range(12)))
    notebook = {"__name__": "__main__", "torch": torch, "table": wb.read_prompts(tmp_path / "prompts.csv")}
    notebook["acts"] = wb.capture(model, IDS, "post_mlp", 0, to=tmp_path / "acts")
    exec(CELL, notebook)
    hooks = [wb.Hook("post_mlp", fn, layers=0) for fn in notebook["functions"]]
    xr.testing.assert_allclose(logits(model, hooks=hooks, client=client), logits(model, hooks=hooks), atol=1e-4)


def test_logs_and_assigned_entries_come_back(client, model):
    def early(x, ctx):
        ctx.context["early"] = x * ctx.context["share"]
        ctx.log(samples=ctx.samples)
        for sample, row in zip(ctx.samples.tolist(), x, strict=True):
            ctx.context[f"sum {sample}"] = round(float(row.sum()), 2)

    def run(where):
        late = wb.Hook("post_mlp", lambda x, ctx: x + ctx.context["early"], layers=1)
        pctx = wb.PrecomputeContext(hooks=[wb.Hook("post_mlp", early, layers=0), late])
        pctx.context["share"] = 0.5
        return pctx, logits(model, hooks=pctx, client=where)

    (there, their_logits), (here, own_logits) = run(client), run(None)
    xr.testing.assert_allclose(their_logits, own_logits, atol=2e-5)
    assert torch.cat(there.logs["samples"][0]).tolist() == list(range(12))
    assert there.context | {"early": 0} == pytest.approx(here.context | {"early": 0}, abs=0.02)


def test_state_that_would_stay_on_a_worker_is_an_error(client, model, tmp_path):
    seen, total, table = [], torch.zeros(()), xr.DataArray([0.0, 0.0], {"layer": [0, 1]})

    def count(x, ctx):
        ctx.context["calls"] = ctx.context.get("calls", 0) + 1

    def add_up(x, ctx):
        total.add_(x.sum())

    def fill(x, ctx):
        table.loc[ctx.layer] = 1

    def assign(x, ctx):
        global LAST
        LAST = x

    def mark(x, ctx):
        mark.was_called = True

    def draw(x, ctx, generator=torch.Generator()):  # noqa: B008
        return x + torch.rand((), generator=generator)

    def enqueue(x, ctx, waiting=deque([lambda: None])):  # noqa: B006
        waiting.append(1)

    appending = (lambda x, _: seen.append(x), lambda x, _: SEEN.append(1), enqueue)
    for fn in (*appending, count, add_up, fill, assign, mark, draw):
        with pytest.raises(ValueError, match=r"would be lost.*ctx\.log"):
            wb.capture(model, IDS, "logits", hooks=wb.Hook("post_mlp", fn), client=client, to=tmp_path / "acts")
        assert not (tmp_path / "acts").exists()
    with pytest.raises(ValueError, match="would be lost"):
        wb.capture(model, IDS, "logits", metric=lambda x: seen.append(1) or x[:, -1, 0], client=client)
    with (
        model.lm_head.register_forward_hook(lambda module, args, output: seen.append(output)),
        pytest.raises(ValueError, match="would be lost"),
    ):
        wb.capture(model, IDS, "logits", client=client)


def test_random_hooks_follow_the_clients_seed_and_differ_between_tasks(client, model):
    def noise(seed):
        torch.manual_seed(seed)
        return logits(model, hooks=wb.Hook("logits", lambda x, _: torch.rand_like(x)), client=client)["logits"].values

    first = noise(1)
    assert np.array_equal(first, noise(1))
    assert len(np.unique(np.concatenate([first, noise(2)]), axis=0)) == 2 * IDS.numel()


def test_an_edit_that_reached_no_token_is_told_on_the_client(client, model):
    with pytest.warns(UserWarning, match="no row had more than 10 tokens"):
        logits(model, hooks=wb.steer("post_mlp", torch.ones(64), positions=50), client=client)
