"""Every call runs in packed batches, and gives what each sample gives alone."""

import collections

import pytest
import torch

import workbench as wb
from tests.by_hand import by_hand, close, variables_by_hand
from tests.experiments.capture.test_capture import count_tokens
from tests.hooks.test_gradients import gradients_by_hand
from tests.tiny import random_ids, tiny_model

PREFIX = random_ids(1, 12, seed=9)[0].tolist()
ROWS = [PREFIX + random_ids(1, length, seed)[0].tolist() for seed, length in enumerate([3, 1, 6, 2, 4])]
ROWS += [ROWS[2][:-2]]  # it lies inside another
DISTINCT = len({tuple(row[:n]) for row in ROWS for n in range(1, len(row) + 1)})
VECTOR = torch.linspace(-1, 1, 64)


@pytest.fixture
def widths(llama, monkeypatch):
    """The number of tokens in each row that the first MLP is given."""
    wb.describe(llama)
    found, first = [], llama.model.layers[0].mlp
    forward = type(first).forward
    monkeypatch.setattr(
        type(first), "forward", lambda self, x: found.extend([x.shape[1]] * (self is first)) or forward(self, x)
    )
    return found


def alone(call):
    return [call([row]) for row in ROWS]


@pytest.mark.parametrize(
    "call",
    [
        lambda model, rows: wb.score(model, rows, wb.log_prob(5)),
        lambda model, rows: wb.score(model, rows, wb.Metric(lambda logits: logits.std(-1), position=-1)),
        lambda model, rows: wb.score(model, rows, wb.kl_divergence(), hooks=wb.ablate("post_act", 1)),
        lambda model, rows: wb.attribute_logits(model, rows, wb.logit(5))["heads"],
        lambda model, rows: wb.capture(model, rows, "unreduced_loss")["unreduced_loss"],
        lambda model, rows: wb.capture(model, rows, "model.layers.2.mlp")["model.layers.2.mlp"].T,
        lambda model, rows: wb.score(model, rows, wb.logit(5), hooks=wb.steer("model.layers.0", VECTOR, positions=2)),
        lambda model, rows: wb.score(
            model, rows, wb.logit(5), hooks=wb.Hook("post_mlp", lambda x, _: x.tanh(), tokenwise=True)
        ),
    ],
)
def test_a_shared_prefix_is_computed_once(llama, widths, call):
    together, tokens = call(llama, ROWS), sum(widths)
    runs = 2 if together.name == "kl_divergence" else 1
    checked = 2 * min(map(len, ROWS))
    assert tokens <= runs * (DISTINCT + checked) < 0.6 * runs * sum(map(len, ROWS))
    close(together, torch.cat([torch.tensor(x.values) for x in alone(lambda rows: call(llama, rows))], -1))


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("metric", [None, wb.logit(5)])
def test_scores_and_their_gradients_in_a_packed_batch(kind, metric):
    model, names = tiny_model(kind), ["pre_mask_attn_weights", "post_mask_attn_weights", "attn_probs"]
    together = wb.capture(model, ROWS, names, metric=metric)
    for sample, own in enumerate(alone(lambda rows: wb.capture(model, rows, names, metric=metric))):
        for name, values in together.wb.select(sample=sample).items():
            close(values[..., : own.sizes["key"]], own[name])
            past_end = values[..., own.sizes["key"] :]
            assert ((past_end == 0) if name == "attn_probs" else past_end.isnull()).all()


def test_patterns_gradients_and_functions_share_one_pass(llama, widths):
    hook = wb.Hook("post_mlp", lambda x, _: x - x.mean(1, keepdim=True))
    for options in ({"variables": "attn_probs"}, {"metric": wb.logit(5)}, {"hooks": hook}):
        widths.clear()
        wb.capture(llama, ROWS, **{"variables": "post_mlp"} | options)
        assert len(widths) == 2  # the check, and all rows


def test_gradients_through_the_faster_products():
    model = tiny_model("llama", intermediate_size=8192, num_hidden_layers=2)
    acts = wb.capture(model, ROWS, "pre_block", 0, metric=wb.logit(5))
    expected = [
        gradients_by_hand(model, torch.tensor([row]), lambda x, _: x[0, -1, 5])["pre_block", 0][0] for row in ROWS
    ]
    close(acts["pre_block_grad"][0], torch.cat(expected), 1e-3)
    assert all(weight.grad is None for weight in model.parameters())


def through_context(x, ctx):
    if ctx.layer == 0:
        ctx.context["mean"] = x.mean(1, keepdim=True)
    return x + ctx.context["mean"] * (ctx.layer == 2)


def through_list():
    kept = []
    return lambda x, ctx: kept.append(x.mean(1, keepdim=True)) if ctx.layer == 0 else x + kept.pop()


def through_variable():
    def hook(x, ctx):
        nonlocal kept
        kept = x.mean(1, keepdim=True) if ctx.layer == 0 else kept
        return x + kept * (ctx.layer == 2)

    kept = None
    return hook


def through_tensor():
    def hook(x, ctx):
        if ctx.layer == 0:
            kept[: len(x)] = x.mean(1, keepdim=True)
        return x + kept[: len(x)] * (ctx.layer == 2)

    kept = torch.zeros(9, 1, 64)
    return hook


def through_module():
    module = torch.nn.Identity()
    module.kept = []
    return lambda x, ctx: module.kept.append(x.mean(1, keepdim=True)) if ctx.layer == 0 else x + module.kept.pop()


def through_buffer():
    module = torch.nn.Identity()
    return lambda x, ctx: module.register_buffer("kept", x.mean(1, keepdim=True)) if ctx.layer == 0 else x + module.kept


class ThroughAttribute(torch.nn.Module):
    def forward(self, x, ctx):
        self.kept = x.mean(1, keepdim=True) if ctx.layer == 0 else self.kept
        return x + self.kept * (ctx.layer == 2)


@pytest.mark.parametrize(
    "fn",
    [
        through_context,
        through_list(),
        through_variable(),
        through_tensor(),
        through_module(),
        through_buffer(),
        ThroughAttribute(),
    ],
)
def test_a_function_may_hand_a_value_from_one_layer_to_another(llama, fn):
    def expected(row):
        mean = variables_by_hand(llama, row)["post_mlp", 0].mean(1, keepdim=True)
        return variables_by_hand(llama, row, lambda *at: at[2] + mean if at[:2] == ("post_mlp", 2) else at[2])

    acts = wb.capture(llama, ROWS, "post_mlp", 3, hooks=wb.Hook("post_mlp", fn, [0, 2]))
    close(acts["post_mlp"][0], torch.cat([expected(row)["post_mlp", 3][0] for row in ROWS]))


@pytest.mark.parametrize("variable", ["post_act", "key_states"])
def test_a_function_gets_each_sample_once_and_whole(llama, widths, variable):
    seen = collections.Counter()

    def note(x, ctx):
        assert x.shape[-2] == ctx.positions.shape[1] == len(ROWS[ctx.samples.item()])
        seen[tuple(ctx.token_ids[0].tolist())] += 1

    wb.capture(llama, ROWS, "post_mlp", hooks=wb.Hook(variable, note, 1))
    assert (seen, len(widths)) == (collections.Counter(map(tuple, ROWS)), 2)


@torch.no_grad()
def test_a_tokenwise_function_is_told_each_tokens_sample_and_position(llama):
    hook = wb.Hook(
        "post_mlp",
        lambda x, ctx: x + VECTOR * (ctx.positions * ctx.samples[:, None])[..., None] / 50,
        1,
        tokenwise=True,
    )

    def expected(sample, row):
        added = VECTOR * torch.arange(len(row))[:, None] * sample / 50
        return by_hand(llama, torch.tensor([row]), lambda *at: at[2] + added if at[:2] == ("post_mlp", 1) else at[2])[
            0
        ][0]

    close(
        wb.capture(llama, ROWS, "logits", hooks=hook)["logits"],
        torch.cat([expected(*each) for each in enumerate(ROWS)]),
    )


@pytest.mark.parametrize("position", [-1, -3, 12])
def test_patching_with_a_metric_of_one_position_and_a_tokenwise_hook(llama, monkeypatch, position):
    corrupt, fn = [[*row[:10], 3, *row[11:]] for row in ROWS], lambda x, _: x.tanh()
    counts = count_tokens(llama, monkeypatch)

    def patched(metric, hook):
        counts[:] = [0] * 4
        return wb.patch(llama, ROWS, corrupt, "pre_block", metric=metric, hooks=hook), sum(counts)

    fast, few = patched(
        wb.Metric(lambda x, samples: x[:, 5] * samples, position=position), wb.Hook("post_act", fn, tokenwise=True)
    )
    plain, many = patched(wb.Metric(lambda x, samples: x[:, position, 5] * samples), wb.Hook("post_act", fn))
    close(fast, plain)
    assert few < many / 10


def test_a_hook_on_the_unembeddings_path_gets_every_logit(llama):
    hook = wb.steer("lm_head", torch.arange(128.0), positions=-1)
    close(wb.score(llama, ROWS, wb.logit(5), hooks=hook), wb.score(llama, ROWS, wb.logit(5)) + 5)


def test_a_prefix_is_carried_through_windows_of_one_sample(llama, widths, monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_FREE_MEMORY", "100kB")
    acts = wb.capture(llama, ROWS, "post_mlp", to=tmp_path, batch_tokens=13)
    assert len(list(tmp_path.glob("*.h5"))) == len(ROWS)
    assert max(widths[-3:]) <= 4
    close(acts["post_mlp"][3], torch.cat([variables_by_hand(llama, row)["post_mlp", 3][0] for row in ROWS]))


def test_two_functions_at_one_point_hand_each_other_their_own_sample(llama):
    def save(x, ctx):
        ctx.context["kept"] = x

    hooks = [
        wb.Hook("post_mlp", save, 1),
        wb.ablate("post_mlp", 1),
        wb.Hook("post_mlp", lambda x, ctx: x + ctx.context["kept"], 1),
    ]
    close(wb.score(llama, ROWS, wb.logit(5), hooks=hooks), wb.score(llama, ROWS, wb.logit(5)))


def test_a_tokenwise_function_may_call_an_edit_that_differs_by_sample(llama):
    edit = wb.steer("post_mlp", VECTOR, 1, strength=list(range(len(ROWS))))
    hook = wb.Hook("post_mlp", lambda x, ctx: edit(x, ctx), 1, tokenwise=True)
    close(wb.score(llama, ROWS, wb.logit(5), hooks=hook), wb.score(llama, ROWS, wb.logit(5), hooks=edit))


def test_a_metric_of_one_position_gets_samples_if_it_names_them(llama):
    plain = wb.score(llama, ROWS, wb.logit(5))
    close(
        wb.score(llama, ROWS, wb.Metric(lambda x, samples=0: x[:, 5] + samples, position=-1)), plain + plain["sample"]
    )
    close(wb.score(llama, ROWS, wb.Metric(lambda x: x.div_(2)[:, 5], position=-1)), plain / 2)


@torch.no_grad()
def test_the_parts_of_a_model_that_adds_its_branches_in_place():
    model, outputs = tiny_model("falcon"), []
    norm, ids = model.transformer.ln_f, torch.tensor(ROWS[:1])
    with (
        model.transformer.h[1].mlp.register_forward_hook(lambda _, __, x: outputs.append(x[0, -1].clone())),
        norm.register_forward_pre_hook(lambda _, args: outputs.append(args[0][0, -1])),
    ):
        model(ids)
    written, stream = outputs
    expected = (
        (written - written.mean())
        / (stream.var(correction=0) + norm.eps).sqrt()
        * norm.weight
        @ model.lm_head.weight[5]
    )
    close(wb.attribute_logits(model, ids, wb.logit(5))["mlps"][1, 0], expected)
