"""Edges and circuits against a literal version in plain torch, and against the laws that they must obey."""

import copy
import functools
import gc

import numpy as np
import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.by_hand import close
from tests.experiments.circuits import literal
from tests.tiny import random_ids, tiny_model
from workbench.features.dictionary import Dictionary
from workbench.weights.offload import streamer_of

METRIC = wb.logit_diff(5, 9)
# The pairs have three lengths, and are alike for none, some or all but one of their tokens. Two pairs begin alike.
CLEAN = [random_ids(1, length, seed=length)[0] for length in (5, 9, 7)]
CLEAN[2][:3] = CLEAN[1][:3]
CORRUPT = [torch.cat([ids[:k], ids[k:] + 1]) for ids, k in zip(CLEAN, (0, 4, 6), strict=True)]
PAIRS = list(zip(CLEAN, CORRUPT, strict=True))
DICTIONARY = Dictionary.random(64, 96, k=6)
OPTIONS = {
    "granite": {"residual_multiplier": 0.4, "embedding_multiplier": 3.0},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
}


def by_hand(logits):
    return logits[-1, 5] - logits[-1, 9]


@functools.cache
def model_of(family):
    return wb.load(tiny_model(family, **{"num_hidden_layers": 2} | OPTIONS.get(family, {})))


@functools.cache
def edges_of(family):
    return wb.edge_attribution(model_of(family), CLEAN, CORRUPT, metric=METRIC)


def names(edges):
    return list(zip(edges.sender.values, edges.receiver.values, strict=True))


def literal_scores(model, steps=None):
    """By edge, the mean score at each position."""
    each = [literal.attribution(model, *pair, by_hand, steps) for pair in PAIRS]
    return {edge: sum(np.pad(own[edge], (0, 9 - len(own[edge]))) for own in each) / len(each) for edge in each[0]}


def check_laws(model, clean=CLEAN, corrupt=CORRUPT, metric=METRIC, **options):
    """The embedding's edges sum to its attribution, and no edges and all edges give the two plain scores."""
    edges = wb.edge_attribution(model, clean, corrupt, metric=metric, **options)
    node = wb.patch(model, clean, corrupt, "pre_block", [], layers=0, metric=metric, method="attribution", **options)
    close(edges[edges.sender == "embed"].sum(), (node - node.corrupt).mean())
    curve = wb.faithfulness(model, clean, corrupt, edges, metric=metric, sizes=[0, len(edges)], **options)
    close(curve.score, [node.corrupt.mean().item(), node.clean.mean().item()])
    return edges


@pytest.mark.parametrize("family", literal.FAMILIES)
def test_every_edge_is_the_literal_one(family):
    edges, expected = edges_of(family), literal_scores(model_of(family))
    assert sorted(names(edges)) == sorted(expected)
    close(edges, [expected[edge].sum() for edge in names(edges)])


@pytest.mark.parametrize("family", literal.FAMILIES)
def test_circuits_and_single_edges_are_the_literal_ones(family):
    model, edges = model_of(family), edges_of(family)
    some = edges[np.random.default_rng(0).random(len(edges)) < 0.6]
    expected = [literal.circuit(model, a, literal.Run(model, b).outputs, set(names(some)), by_hand) for a, b in PAIRS]
    close(wb.circuit_score(model, CLEAN, CORRUPT, some, metric=METRIC), expected)

    few = [("embed", "head 0.1 k"), ("head 0.3", "head 1.1 v"), ("head 0.2", "mlp 1"), ("mlp 0", "logits")]
    patched = wb.edge_attribution(model, CLEAN[1], CORRUPT[1], metric=METRIC, method="exact", edges=few)
    assert names(patched) == names(edges.sel(edge=patched.edge)) == few
    close(patched, [literal.one_edge(model, *PAIRS[1], edge, by_hand) for edge in few])


@pytest.mark.parametrize("family", ["gpt2", "granite", "gemma2"])
def test_a_senders_edges_sum_to_its_attribution(family):
    sums = edges_of(family).groupby("sender").sum()
    patch = functools.partial(wb.patch, model_of(family), CLEAN, CORRUPT, metric=METRIC, method="attribution")
    heads, mlps = patch("head_output", ["layer", "head"]), patch("mlp_residual", "layer")
    found = [sums.sel(sender=[f"head {layer}.{head}" for head in range(4)]).values for layer in range(2)]
    close(np.stack(found), (heads - heads.corrupt).mean("sample"))
    close(sums.sel(sender=["mlp 0", "mlp 1"]), (mlps - mlps.corrupt).mean("sample"))


def test_integrated_gradients_by_position_and_by_name():
    model = model_of("llama")
    score = functools.partial(wb.edge_attribution, model, CLEAN, CORRUPT, metric=METRIC, steps=2)
    edges, expected = score(by_position=True), literal_scores(model, steps=2)
    expected = np.stack([expected[edge] for edge in names(edges)])
    close(edges, expected)
    named = score(positions={"early": [0, 1, 4], "overlapping": 4})
    assert named.position.values.tolist() == ["early", "overlapping"]
    close(named, np.stack([expected[:, [0, 1, 4]].sum(1), expected[:, 4]], 1))
    close(score(positions=[3, 4], batch_tokens=9), expected[:, 3:5].sum(1))


def test_with_many_steps_the_embeddings_edges_sum_to_the_whole_effect():
    edges = wb.edge_attribution(model_of("gpt2"), CLEAN, CORRUPT, metric=METRIC, steps=24)
    close(edges[edges.sender == "embed"].sum(), edges.clean - edges.corrupt, 0.02)


@pytest.mark.parametrize(("family", "align"), [("gpt2", None), ("gemma2", "end")])
def test_the_rest_at_their_mean(family, align):
    model, edges = model_of(family), edges_of(family)
    some, runs = edges[::2], [literal.Run(model, ids).outputs for ids in CORRUPT]
    flip = (lambda x: x.flip(1)) if align else (lambda x: x)

    def mean(sender, length):
        rows = [flip(run[sender])[0] for run in runs]
        padded = torch.nn.utils.rnn.pad_sequence(rows, padding_value=torch.nan)
        return flip(padded.nanmean(1)[None, :length])

    rests = [{sender: mean(sender, len(ids)) for sender in runs[0]} for ids in CLEAN]
    expected = [literal.circuit(model, *both, set(names(some)), by_hand) for both in zip(CLEAN, rests, strict=True)]
    close(wb.circuit_score(model, CLEAN, CORRUPT, some, metric=METRIC, rest="mean", align=align), expected)


@settings(max_examples=5)
@given(st.integers(0, 2**16), st.floats(0.05, 0.95), st.sampled_from([None, 9]))
def test_any_circuit_is_the_literal_one(seed, share, batch_tokens):
    model, edges, rng = model_of("gpt_neox"), edges_of("gpt_neox"), np.random.default_rng(seed)
    chosen = names(edges[rng.random(len(edges)) < share])
    found = wb.circuit_score(model, CLEAN, CORRUPT, chosen * 2, metric=METRIC, batch_tokens=batch_tokens)
    clean, corrupt = PAIRS[index := seed % 3]
    close(found[index], literal.circuit(model, clean, literal.Run(model, corrupt).outputs, set(chosen), by_hand))


def test_faithfulness_scores_the_top_edges_on_other_pairs():
    model, edges, (clean, corrupt) = model_of("llama"), edges_of("llama"), random_ids(4, 6).chunk(2)
    curve = wb.faithfulness(model, clean, corrupt, edges.drop_attrs(), metric=METRIC, sizes=[20, 0, 10**6])
    score = wb.circuit_score(model, clean, corrupt, wb.top_edges(edges, 20), metric=METRIC)
    close(curve, [((score - score.corrupt).mean() / (score.clean - score.corrupt).mean()).item(), 0, 1])
    assert curve.kept.values.tolist() == [len(wb.top_edges(edges, 20)), 0, len(edges)]
    assert wb.faithfulness(model, clean, corrupt, edges, metric=METRIC)["size"][-1] == len(edges)


@pytest.mark.parametrize(
    ("family", "sender", "receiver"),
    [("bloom", "head 0.1", "head 1.2 k"), ("deepseek_v3", "head 0.1", "mixer 1"), ("qwen3_next", "mixer 0", "mixer 1")],
)
def test_the_graph_is_as_fine_as_the_model_allows(family, sender, receiver):
    assert (sender, receiver) in names(check_laws(model_of(family)))


@pytest.mark.parametrize(
    ("hook", "node"),
    [
        (wb.project_out("post_mlp", torch.ones(64), layers=[0, 1]), "edit post_mlp 1"),
        (wb.Hook("post_attn", lambda x, _: x.tanh(), layers=0), "edit post_attn 0"),
        (wb.ablate("attn_weighted_values", layers=0, heads=1), "head 0.1"),
        (wb.Hook("head_output", lambda x, _: x.tanh(), layers=0, tokenwise=True), "head 0.1"),
        (wb.project_out("pre_attn", torch.ones(64), layers=1), "head 1.1"),
        (wb.splice(wb.Features(DICTIONARY, "pre_attn", 0, "attn_residual")), "mixer 0"),
        (wb.Hook("model.layers.0.self_attn.o_proj", lambda x, _: x.tanh()), "mixer 0"),
    ],
)
def test_the_laws_hold_under_hooks(hook, node):
    assert node in check_laws(model_of("llama"), hooks=hook).sender


def test_noise_corrupts_equal_prompts():
    noise = wb.noise("post_tok_embeddings", std=0.1, positions=[2, 3], seed=0)
    check_laws(model_of("gpt2"), CLEAN, CLEAN, corrupt_hooks=noise)


@pytest.mark.parametrize("family", ["llama", "bloom"])  # packed, and in plain batches
@pytest.mark.parametrize(
    "metric",
    [wb.log_prob([[5, 6, 7]] * 3) - wb.log_prob([[9, 8]] * 3), wb.logit(5, position=2) + wb.kl_divergence()],
    ids=str,
)
def test_the_laws_hold_for_long_answers_and_for_metrics_of_shared_tokens(family, metric):
    check_laws(model_of(family), metric=metric)


@pytest.mark.parametrize(("align", "last"), [(None, 10), ("end", 1)])
def test_the_positions_of_long_answers_follow_the_prompts(align, last):
    metric = wb.log_prob([[5, 6, 7]] * 3) - wb.log_prob([[9, 8]] * 3)
    score = functools.partial(wb.edge_attribution, model_of("llama"), CLEAN, CORRUPT, metric=metric, align=align)
    edges = score(by_position=True)
    close(edges.sum("position"), score())
    assert edges.position[-1] == last


def test_a_circuit_needs_a_loss_on_tokens_that_both_prompts_have():
    model, corrupt = model_of("llama"), [torch.cat([ids[:2] + 1, ids[2:]]) for ids in CLEAN]
    edges = check_laws(model, CLEAN, corrupt, wb.loss(positions=[2, 4]))
    with pytest.raises(ValueError, match="In pair 0, loss reads other positions or predicts"):
        wb.circuit_score(model, CLEAN, corrupt, edges, metric=wb.loss())


def test_edges_that_are_blanked_or_masked_are_not_in_the_circuit():
    edges = edges_of("llama")
    score = functools.partial(wb.circuit_score, model_of("llama"), CLEAN, CORRUPT, metric=METRIC)
    circuits = wb.top_edges(edges, [30, 60])
    close(score(circuits.sel(size=30)), score(wb.top_edges(edges, 30)))
    close(score(edges > 0), score(edges[edges > 0]))
    with pytest.raises(ValueError, match="Pick one first"):
        score(circuits)
    table = circuits.sel(size=30).to_dataframe("score")
    close(score(table.dropna()), score(wb.top_edges(edges, 30)))
    for blanked in (table, circuits.to_dataset(name="score")):
        with pytest.raises(ValueError, match="have no score"):
            score(blanked)


def test_progress_goes_once_from_start_to_end_in_a_call_of_two_rounds():
    done = []
    wb.circuit_score(model_of("llama"), CLEAN, CORRUPT, [], metric=METRIC, rest="mean", progress=done.append)
    assert done == sorted(done)
    assert {0.5, 1} <= set(done)


def test_unequal_prompts_are_matched_from_the_end():
    model, options = model_of("gpt2"), {"metric": METRIC, "align": "end"}
    clean, corrupt = CLEAN[:2], CLEAN[1::-1]
    edges = wb.edge_attribution(model, clean, corrupt, by_position=True, **options)
    node = wb.patch(model, clean, corrupt, "mlp_residual", "position", layers=0, method="attribution", **options)
    close(edges[edges.sender == "mlp 0"].sum("edge"), (node - node.corrupt).mean("sample"))
    for some, prompts in ((edges.sum("position"), clean), ([], corrupt)):
        close(wb.circuit_score(model, clean, corrupt, some, **options), wb.score(model, prompts, METRIC))

    some, found = edges.sum("position")[::2], []
    for own, other in zip(clean, corrupt, strict=True):
        of_clean, of_corrupt, count = literal.Run(model, own).outputs, literal.Run(model, other).outputs, 5
        rest = {name: torch.cat([x[:, :-count], of_corrupt[name][:, -count:]], 1) for name, x in of_clean.items()}
        found.append(literal.circuit(model, own, rest, set(names(some)), by_hand))
    close(wb.circuit_score(model, clean, corrupt, some, **options), found)


def test_a_16_bit_model_gives_the_results_of_its_float32_copy():
    narrow = wb.load(tiny_model("gpt2", num_hidden_layers=2).bfloat16())
    wide = wb.load(tiny_model("gpt2", num_hidden_layers=2).bfloat16().float())
    close(edges := check_laws(narrow), wb.edge_attribution(wide, CLEAN, CORRUPT, metric=METRIC))
    rough = wb.edge_attribution(narrow, CLEAN, CORRUPT, metric=METRIC, precision="model")
    assert (edges.precision, rough.precision) == ("float32", "bfloat16")
    close(rough, edges, 0.1)
    score = wb.circuit_score(narrow, CLEAN, CORRUPT, edges, metric=METRIC, precision="model")
    close(score, score.clean, 0.1)


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_an_offloaded_model_gives_the_same(family):
    model = wb.offload(tiny_model(family, num_hidden_layers=2), 250_000, device="cpu", progress=False)
    assert streamer_of(model) is not None
    close(edges := wb.edge_attribution(model, CLEAN, CORRUPT, metric=METRIC), edges_of(family))
    one_by_one = functools.partial(wb.edge_attribution, method="exact", edges=edges[:40:13])
    for call in (one_by_one, functools.partial(wb.circuit_score, edges=edges[::2])):
        close(call(model, CLEAN, CORRUPT, metric=METRIC), call(model_of(family), CLEAN, CORRUPT, metric=METRIC))


def test_an_adapter_counts_as_part_of_its_projection():
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj", "o_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny_model("llama", num_hidden_layers=2), config).eval()
    merged, adapted = wb.load(copy.deepcopy(adapted).merge_and_unload()), wb.load(adapted)
    close(edges := check_laws(adapted), wb.edge_attribution(merged, CLEAN, CORRUPT, metric=METRIC))
    close(*(wb.circuit_score(each, CLEAN, CORRUPT, edges[::2], metric=METRIC) for each in (adapted, merged)))


@pytest.mark.parametrize(
    "call", [wb.edge_attribution, functools.partial(wb.circuit_score, edges=[("embed", "logits")])]
)
def test_each_group_of_pairs_is_freed_before_the_next(call):
    model, (clean, corrupt), alive = model_of("gpt2"), random_ids(12, 4).chunk(2), []

    def count_tensors(_):
        alive.append(sum(type(x) is torch.Tensor for x in gc.get_objects(generation=0) + gc.get_objects(generation=1)))

    gc.collect(1)
    gc.disable()
    try:
        call(model, clean, corrupt, metric=METRIC, batch_tokens=4, progress=count_tensors)
    finally:
        gc.enable()
    assert len(alive) == 6
    assert alive[1] == alive[-1] > 0


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("opt", {"do_layer_norm_before": False}, "norming or scaling the stream"),
        ("gemma4_text", {}, "hand on more than the stream"),
    ],
)
def test_a_model_whose_stream_is_no_sum_is_refused(family, options, reason):
    with pytest.raises(ValueError, match=f"no graph of edges: .*{reason}"):
        wb.edge_attribution(wb.load(tiny_model(family, **options)), CLEAN, CORRUPT, metric=METRIC)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "count of integrated-gradient steps"),
        ({"method": "exact"}, "patches the given `edges`"),
        ({"edges": []}, "goes with method='exact'"),
        ({"method": "exact", "edges": [("head 7.0", "logits")]}, "no sender 'head 7.0'"),
        ({"method": "exact", "edges": [("mlp 1", "mlp 0")]}, "no edge from 'mlp 1' to 'mlp 0'"),
        ({"method": "exact", "edges": ("embed", "logits")}, "This tuple is none of them"),
        ({"corrupt_hooks": wb.ablate("post_act", layers=0)}, "`corrupt_hooks` acts on post_act"),
        ({"hooks": wb.Hook("model.layers.0", lambda x, _: x)}, "lies between the nodes"),
        ({"hooks": wb.splice(wb.Features(DICTIONARY, "post_attn", 0, "mlp_residual"))}, "no edge stands for"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wb.edge_attribution(model_of("llama"), CLEAN, CORRUPT, metric=METRIC, **options)


def test_there_must_be_an_effect_to_recover():
    with pytest.raises(ValueError, match="no effect to recover"):
        wb.faithfulness(model_of("llama"), CLEAN, CLEAN, edges_of("llama"), metric=METRIC)
