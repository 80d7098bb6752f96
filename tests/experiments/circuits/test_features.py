"""Features as nodes, against a literal version in which each of them encodes its own sum of the senders' outputs."""

import functools
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.by_hand import close
from tests.experiments.circuits import literal
from tests.experiments.circuits.test_edges import CLEAN, CORRUPT, METRIC, PAIRS, by_hand, model_of, names
from tests.experiments.patching.test_features import WIDTH, module
from tests.tiny import tiny_model
from workbench.features.dictionary import Dictionary


class Foreign(torch.nn.Module):
    """A dictionary whose features have no fixed gradient."""

    def __init__(self):
        super().__init__()
        self.inner = module()

    def encode(self, x):
        return self.inner.encode(x).square()

    def decode(self, features):
        return self.inner.decode(features)


STREAM = wb.Features(module(k=6), "post_mlp", 0, name="stream", centre=True)
EMBEDDING = wb.Features(module(), "pre_block", 0, name="of embedding")
ATTENTION = wb.Features(module(k=6, normalise="layer_norm"), "attn_residual", 1, name="attention")
MLP = wb.Features(Foreign(), "mlp_residual", 1, name="mlp")
TRANSCODER = wb.Features(module(k=6, W_skip=torch.eye(64) / 4), "pre_mlp", 0, "mlp_residual", name="transcoder")
MIDDLE = wb.Features(module(k=6), "post_attn", 1, name="middle")
UNNORMED = wb.Features(module(k=6), "post_attn", 1, "mlp_residual", name="unnormed")
LAST = wb.Features(module(k=6), "post_mlp", 1, name="last")
EVERY_KIND = (MLP, STREAM, TRANSCODER, ATTENTION)


class Run(literal.Run):
    """`kept` has the features of each dictionary that are nodes."""

    def __init__(self, model, ids, kept, *more, ablated=None, **options):
        self.kept, self.replaced, self.blocks = (
            kept,
            set(),
            model.get_submodule(literal.FAMILIES[model.config.model_type].blocks),
        )
        self.ablated = ablated or {}
        super().__init__(model, ids, *more, **options)

    def read(self, receiver, senders, bias):
        self.senders[receiver] = senders
        self.inputs[receiver] = (sum(self.carry(name, receiver, self.outputs[name]) for name in senders) + bias).clone()
        return self.inputs[receiver]

    def live(self, unseen=None):
        hidden = (f"head {unseen}.", *(f"{kind} attention" for kind in ("feature", "rest", "error") if unseen == 1))
        return [name for name in self.outputs if name not in self.replaced and not name.startswith(hidden)]

    def split(self, sae, senders, bias, normed=lambda x: x, whole=lambda x: x):
        """Add the nodes, each of which reads its own sum of the senders."""
        columns = {f"feature {sae} {number}": [number] for number in self.kept[sae]}
        others = {*range(WIDTH)} - {*self.kept[sae], *self.ablated.get(sae, ())}
        columns |= {f"rest {sae}": sorted(others), f"error {sae}": range(WIDTH)}
        for name, own in columns.items():
            stream = self.read(name, senders, bias)
            x = normed(stream) - sae.centre * normed(stream).mean(-1, keepdim=True)
            features = sae.module.encode(x) * torch.isin(torch.arange(WIDTH), torch.tensor(own))
            decode = functools.partial(getattr(sae.module, "inner", sae.module).decode, x=x)
            added = decode(features) - decode(0 * features)
            self.outputs[name] = whole(stream) - added if name.startswith("error") else added

    def stream(self, receiver, unseen=None):
        """Dictionaries are put in when the first receiver after them asks for its stream."""
        layer = 2 if receiver == "logits" else int(receiver.split()[1].split(".")[0])
        now = (layer, 2 if receiver.startswith("mlp") and unseen is None else 0)
        order = ["pre_block", "attn_residual", "post_attn", "mlp_residual", "post_mlp"]
        for sae in sorted(self.kept, key=lambda sae: (sae.layer, order.index(sae.written))):
            if f"error {sae}" not in self.outputs and (sae.layer, order.index(sae.written)) <= now:
                self.attach(sae)
        biases = self.biases if unseen is None else self.biases[:-1]
        if any(sae.writes and receiver == f"mlp {sae.layer}" for sae in self.kept):
            self.before_mlp = self.live(unseen), sum(biases)
            return self.outputs["embed"].detach()
        return self.read(receiver, self.live(unseen), sum(biases))

    def attach(self, sae):
        block, family, replaced = self.blocks[sae.layer], self.family, [f"mlp {sae.layer}"]
        if sae.writes:
            norm = block.get_submodule(family.mlp_norm).forward if family.mlp_norm else torch.clone
            end = torch.clone if family.mlp_end == family.mlp else block.get_submodule(family.mlp_end).forward
            normed = norm if sae.source == "pre_mlp" else torch.clone
            self.split(sae, *self.before_mlp, normed, lambda x: end(block.mlp.forward(norm(x))) * self.scale)
        elif sae.source == "mlp_residual":
            self.split(sae, replaced, 0)
        elif sae.source == "attn_residual":
            self.split(sae, replaced := [f"head {sae.layer}.{head}" for head in range(4)], self.biases[-1])
            self.biases[-1] = 0
        else:
            self.split(sae, replaced := self.live(), sum(self.biases))
            self.biases = [0]
        self.replaced.update(replaced)


def kept_of(edges, dictionaries):
    return {sae: json.loads(edges.attrs["features"])[sae] for sae in dictionaries}


@functools.cache
def edges_of(family, dictionaries, steps=None):
    return wb.edge_attribution(
        model_of(family), CLEAN, CORRUPT, metric=METRIC, features=dictionaries, keep=3, steps=steps
    )


@pytest.mark.parametrize(
    ("family", "dictionaries", "steps"),
    [
        ("gpt2", EVERY_KIND, 1),
        ("llama", (LAST, UNNORMED, MIDDLE, EMBEDDING), 2),
        ("gpt_neox", EVERY_KIND, 1),
        ("cohere", (TRANSCODER, MLP), 1),
        ("gemma2", (TRANSCODER, ATTENTION), 1),
        ("olmo2", (TRANSCODER, MLP), 1),
        ("granite", (TRANSCODER, ATTENTION), 1),
        ("mixtral", (TRANSCODER, STREAM), 1),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_edges_and_circuits_are_the_literal_ones(family, dictionaries, steps, monkeypatch):
    model, edges = model_of(family), edges_of(family, dictionaries, steps)
    monkeypatch.setattr(literal, "Run", lambda model, ids, *more, **options: Run(model, ids, kept, *more, **options))
    kept, options = kept_of(edges, dictionaries), {"metric": METRIC, "features": dictionaries}
    each = [literal.attribution(model, *pair, by_hand, steps) for pair in PAIRS]
    assert sorted(names(edges)) == sorted(each[0])
    close(edges, [sum(own[edge].sum() for own in each) / len(each) for edge in names(edges)])

    some, pair = edges[np.random.default_rng(0).random(len(edges)) < 0.8], PAIRS[1]
    expected = literal.circuit(model, pair[0], literal.Run(model, pair[1]).outputs, set(names(some)), by_hand)
    close(wb.circuit_score(model, CLEAN, CORRUPT, some, **options)[1], expected)

    nodes = [f"feature {dictionaries[0]} {kept[dictionaries[0]][0]}", f"error {dictionaries[1]}"]
    few = edges[[np.flatnonzero(edges.receiver == node)[0] for node in nodes]]
    patched = wb.edge_attribution(model, *pair, method="exact", edges=few, **options)
    close(patched, [literal.one_edge(model, *pair, edge, by_hand) for edge in names(few)])


def test_the_strongest_features_are_kept_and_their_edges_sum_to_their_attribution():
    model, edges = model_of("gpt2"), edges_of("gpt2", EVERY_KIND)
    sums = edges.groupby("sender").sum()
    for sae in (MLP, STREAM, TRANSCODER):
        nodes = wb.patch(model, CLEAN, CORRUPT, sae, "feature", metric=METRIC, method="attribution")
        effects, kept = (nodes - nodes.corrupt).mean("sample"), kept_of(edges, [sae])[sae]
        assert kept == sorted(np.argsort(-abs(effects.values))[:3])
        close(sums.sel(sender=[f"feature {sae} {number}" for number in kept]), effects[kept])
        close(sums.sel(sender=f"rest {sae}"), effects.drop_sel(feature=kept).sum())
        close(sums.sel(sender=f"error {sae}"), (nodes.error - nodes.corrupt).mean())


@pytest.mark.parametrize("wrap", [lambda own: own, lambda own: SimpleNamespace(encode=own.encode, decode=own.decode)])
def test_a_feature_that_is_off_in_the_corrupt_run_receives_what_it_sends(wrap):
    model, sae = model_of("gpt2"), wb.Features(wrap(module()), "post_mlp", 0, name="relu")
    is_on = wb.capture(model, PAIRS[0], sae, tokens="last")["relu"].values[0] > 0
    edges = wb.edge_attribution(model, *PAIRS[0], metric=METRIC, features=sae, keep=WIDTH, positions=-1)
    nodes = [f"feature relu {number}" for number in np.flatnonzero(is_on[0])]
    received, sent = (edges.groupby(end).sum().sel({end: nodes}).values for end in ("receiver", "sender"))
    assert (is_on[0] & ~is_on[1]).any()
    close(received, sent)


@settings(max_examples=4)
@given(
    dictionaries=st.lists(st.sampled_from(range(6)), min_size=1, unique=True),
    keep=st.sampled_from([1, 4, 100]),
    rest=st.sampled_from(["corrupt", "mean"]),
    options=st.sampled_from([{}, {"batch_tokens": 9}, {"hooks": wb.steer("post_mlp", torch.arange(64) / 64)}]),
)
def test_the_laws_hold_for_any_dictionaries(dictionaries, keep, rest, options):
    model, features = model_of("llama"), [[*EVERY_KIND, MIDDLE, LAST][at] for at in dictionaries]
    arguments, options = (model, CLEAN, CORRUPT), options | {"metric": METRIC}
    plain, edges = (
        wb.edge_attribution(*arguments, **options, **more) for more in ({}, {"features": features, "keep": keep})
    )
    sums, plain_sums = xr.align(edges.groupby("sender").sum(), plain.groupby("sender").sum())
    close(sums, plain_sums)
    curve = wb.faithfulness(*arguments, edges, sizes=[0, len(edges)], features=features, rest=rest, **options)
    close(curve.score, wb.faithfulness(*arguments, plain, sizes=[0, len(plain)], rest=rest, **options).score)


def test_an_ablated_feature_is_in_no_node(monkeypatch):
    model, pair, strongest = model_of("gpt2"), PAIRS[1], kept_of(edges_of("gpt2", EVERY_KIND), EVERY_KIND)
    ablated = {sae: own[:2] for sae, own in strongest.items()}
    options = {
        "metric": METRIC,
        "features": EVERY_KIND,
        "hooks": [wb.ablate(sae, features=ablated[sae]) for sae in ablated],
    }
    edges = wb.edge_attribution(model, *pair, keep=3, steps=1, **options)
    kept = kept_of(edges, EVERY_KIND)
    assert all(set(kept[sae]).isdisjoint(ablated[sae]) for sae in kept)
    monkeypatch.setattr(
        literal, "Run", lambda *first, **more: Run(*first[:2], kept, *first[2:], ablated=ablated, **more)
    )
    expected = literal.attribution(model, *pair, by_hand, steps=1)
    close(edges, [expected[edge].sum() for edge in names(edges)])
    some = edges[edges.edge % 7 > 0]
    expected = literal.circuit(model, pair[0], literal.Run(model, pair[1]).outputs, set(names(some)), by_hand)
    close(wb.circuit_score(model, *pair, some, **options), [expected])


def test_positions_and_unequal_pairs_decide_what_is_kept():
    arguments, options = (model_of("gpt2"), CLEAN, CORRUPT[::-1]), {"metric": METRIC, "align": "end", "positions": -2}
    edges = wb.edge_attribution(*arguments, features=STREAM, keep=100, **options)
    nodes = wb.patch(*arguments, STREAM, "feature", method="attribution", **options)
    assert kept_of(edges, [STREAM])[STREAM] == np.flatnonzero((nodes != nodes.corrupt).any("sample")).tolist()
    close(edges[edges.sender == "rest stream"].sum(), 0.0)


def test_sixteen_bits_and_offloading_give_the_results_of_float32(tmp_path):
    half, features = tiny_model("gpt2", num_hidden_layers=2).bfloat16(), {TRANSCODER: [1, 5], STREAM: [2]}
    half.save_pretrained(tmp_path)

    def found(model, **options):
        options |= {"metric": METRIC, "features": features}
        edges = wb.edge_attribution(model, CLEAN, CORRUPT, **options)
        return [*edges.values, *wb.circuit_score(model, CLEAN, CORRUPT, edges[edges.edge % 5 > 0], **options).values]

    widened, rounded, expected = found(half), found(half, precision="model"), found(half.float())
    close(widened, expected)
    close(rounded, expected, 0.3)
    close(found(wb.load(tmp_path, memory=400_000, device="cpu")), expected)


def test_edges_as_names_need_to_say_what_the_rest_is():
    edges, model = edges_of("gpt2", EVERY_KIND), model_of("gpt2")
    score = functools.partial(wb.circuit_score, model, CLEAN, CORRUPT, metric=METRIC)
    named = edges[~edges.sender.str.startswith("rest") & ~edges.receiver.str.startswith("rest")]
    close(score(names(named), features=EVERY_KIND), score(named, features=EVERY_KIND))
    some = edges[edges.edge % 7 > 0]
    close(score(names(some), features=kept_of(edges, EVERY_KIND)), score(some, features=EVERY_KIND))
    with pytest.raises(ValueError, match="do not tell which features 'rest mlp'"):
        score(names(some), features=EVERY_KIND)
    with pytest.raises(ValueError, match="scored with the dictionary stream"):
        score(some, features=[MLP])
    with pytest.raises(ValueError, match="other features of mlp"):
        score(some, features=kept_of(edges, EVERY_KIND) | {MLP: [0]})
    retrained = wb.Features(Dictionary.random(64, WIDTH, k=6, seed=77), "post_mlp", 0, name="stream")
    with pytest.raises(ValueError, match="other weights of the dictionary stream"):
        score(some, features=[retrained if sae is STREAM else sae for sae in EVERY_KIND])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": [7]}, "takes dictionaries"),
        ({"features": "post_mlp"}, "takes dictionaries"),
        ({"features": [STREAM, STREAM]}, "a name and a place of its own"),
        ({"features": [MLP, UNNORMED]}, "a name and a place of its own"),
        ({"features": {STREAM: [WIDTH]}}, "no feature 24"),
        ({"features": STREAM, "keep": 0}, "from 1"),
        ({"keep": 3}, "none to prune"),
        ({"features": STREAM, "keep": 3, "method": "exact", "edges": []}, "Leave out `keep`"),
        ({"features": wb.Features(module(), "pre_attn", 1)}, "neither the stream nor what a branch adds"),
        ({"features": wb.Features(module(), "pre_block", 1, "mlp_residual")}, "To take an MLP's place"),
        ({"features": wb.Features(module(), "pre_attn", 1, "attn_residual")}, "To take an MLP's place"),
        ({"features": STREAM, "hooks": wb.ablate(STREAM, features=1, positions=1)}, "acts on the features of stream"),
        ({"features": STREAM, "hooks": wb.clamp(STREAM, features=1, value=2.0)}, "only be ablated"),
        ({"features": EMBEDDING, "hooks": wb.ablate(EMBEDDING, features=1)}, "not at the embedding"),
        ({"features": TRANSCODER, "hooks": wb.steer("pre_mlp", torch.ones(64))}, "beside them"),
    ],
)
def test_what_cannot_be_a_node_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.edge_attribution(model_of("gpt2"), CLEAN, CORRUPT, metric=METRIC, **options)
