"""A use of each public call that takes a model. Each gives labelled arrays, tensors or plain data, to be compared."""

import copy
import functools
import tempfile
from unittest import mock

import numpy as np
import torch
import xarray as xr
from transformers import LogitsProcessorList, StoppingCriteriaList

import workbench as wb
from tests.devices.accelerator.placements import placed
from tests.features.modules import Normalising
from tests.serving.served import direction, send
from tests.tiny import random_ids
from workbench.decoding import sharing
from workbench.features.dictionary import Dictionary

IDS = random_ids(4, 9)
RAGGED = [ids[: 4 + 2 * row].tolist() for row, ids in enumerate(random_ids(4, 10, seed=1))]
PREFIXED = [random_ids(1, 70, seed=2)[0].tolist() + ids for ids in RAGGED]
CORRUPT = [[ids[0], 7, *ids[2:]] for ids in RAGGED]
ANSWERS = torch.tensor([5, 6, 7, 8])
METRIC = wb.logit_diff([5, 6, 7, 8], 9)
STEER = wb.steer("post_mlp", direction(0).double().numpy(), layers=[1, 2], strength=0.5)
TRANSCODER = wb.Features(Dictionary.random(64, 8, k=3), "pre_mlp", layer=2, writes="mlp_residual")
PATTERN_EDIT = wb.ablate("attn_probs", layers=[1, 2], heads=0, positions=2)
PATTERNS = ["post_mlp", "attn_probs", "post_mask_attn_weights", "unreduced_loss"]

CALLS = {}  # by the public name, and after a colon the way in which it is used
DRAWING = {"generate: sampling", "generate: function", "generate: transformers loop", "serve: completions"}


def assert_same(found, expected):
    if isinstance(expected, xr.Dataset | xr.DataArray):
        xr.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
    elif isinstance(expected, torch.Tensor | np.ndarray | float):
        found, expected = (torch.as_tensor(x).detach().cpu() for x in (found, expected))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys()
        assert_same([found[key] for key in expected], list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected


def use(name, **ways):
    CALLS.update({f"{name}: {way.replace('_', ' ')}": call for way, call in ways.items()})


@functools.cache
def every_edit(samples=4):
    """Each has a layer on either half of a model."""
    reference = wb.capture(placed("cpu"), IDS, ["post_act", "mlp_residual"])
    return [
        wb.steer("post_mlp", direction(1), strength=[0.1, 0.2, 0.3, 0.4][:samples], positions="response"),
        wb.steer("pre_mlp", direction(2).double().numpy(), strength=0.3, positions=[1, -1]),
        wb.ablate("attn_weighted_values", heads=[(0, 1), (3, 2)]),
        wb.ablate("post_act", neurons=range(9), method="mean", reference=reference),
        wb.ablate("mlp_residual", layers=[0, 3], method="resample", reference=reference),
    ]


def halve_odd_positions(x, ctx):
    return x.where(ctx.along_tokens(ctx.mask & (ctx.positions % 2 == 0)), x / 2)


FUNCTION = wb.Hook("mlp_residual", halve_odd_positions)


def stored(model):
    with tempfile.TemporaryDirectory() as folder:
        acts = wb.capture(model, RAGGED, "post_mlp", to=f"{folder}/acts").load()
    batches = wb.shuffled_batches(acts, "post_mlp", batch_size=16, layer=1, device=model.device)
    return acts, list(batches)


use("describe", variables=lambda model: wb.describe(model).dims)
use(
    "capture",
    every_variable=lambda model: wb.capture(model, RAGGED, list(wb.describe(placed("cpu")).dims)),
    module_paths=lambda model: wb.capture(model, IDS.to(model.device), ["model.layers.3.mlp.up_proj", "model.norm"]),
    shared_prefixes=lambda model: wb.capture(model, PREFIXED, "post_act", tokens="last"),
    pooled=lambda model: wb.capture(model, RAGGED, "post_mlp", tokens="mean", hooks=FUNCTION),
    edits=lambda model: wb.capture(model, RAGGED, "post_mlp", hooks=every_edit()),
    gradients=lambda model: wb.capture(model, RAGGED, ["post_act", "attn_probs"], metric=METRIC),
    stored=stored,
    features=lambda model: [wb.capture(model, PREFIXED, dictionaries(), tokens=kept) for kept in ("all", "mean")],
)
use(
    "score",
    answers=lambda model: [wb.score(model, RAGGED, metric(ANSWERS)) for metric in (wb.logit, wb.log_prob)],
    divergence=lambda model: wb.score(model, RAGGED, wb.kl_divergence(), hooks=STEER),
    function=lambda model: wb.score(model, RAGGED, lambda logits: logits[:, -1, 5]),
)
use(
    "Metric.scorer",
    answers_on_the_cpu=lambda model: wb.score(
        model, RAGGED, wb.Metric(lambda logits, samples: logits[range(len(samples)), ANSWERS[samples]], position=-1)
    ),
    answers_on_the_device=lambda model: wb.score(
        model, RAGGED, wb.Metric(lambda x, samples: x[:, -1].gather(1, ANSWERS.to(x.device)[samples, None])[:, 0])
    ),
)
use(
    "patch",
    streams=lambda model: wb.patch(model, RAGGED, CORRUPT, "pre_block", positions=[1, -1], metric=METRIC),
    heads=lambda model: wb.patch(model, RAGGED, CORRUPT, "attn_weighted_values", ("layer", "head"), metric=METRIC),
    patterns=lambda model: wb.patch(model, RAGGED, CORRUPT, "attn_probs", "layer", metric=wb.kl_divergence()),
    attribution=lambda model: wb.patch(
        model, RAGGED, CORRUPT, "post_act", ("layer", "neuron"), metric=METRIC, method="attribution"
    ),
    integrated=lambda model: wb.patch(
        model, RAGGED, CORRUPT, "mlp_residual", "layer", metric=METRIC, layers=[1, 2], method="attribution", steps=2
    ),
    features=lambda model: [
        wb.patch(model, RAGGED, CORRUPT, TRANSCODER, "feature", metric=METRIC, features=[0, 3], method=method)
        for method in ("exact", "attribution")
    ],
)
use(
    "path_patch",
    to_logits=lambda model: wb.path_patch(model, RAGGED, CORRUPT, layers=[1, 2], metric=METRIC),
    to_heads=lambda model: wb.path_patch(model, RAGGED, CORRUPT, "query_states", [(3, 1)], metric=METRIC),
)
EDGES = [("embed", "head 0.1 v"), ("head 0.1", "head 2.0 k"), ("head 2.0", "mlp 2"), ("mlp 2", "logits")]


def edges_of(model, **options):
    return wb.edge_attribution(model, RAGGED, CORRUPT, metric=METRIC, **options)


def feature_circuit(model):
    features = [TRANSCODER, wb.Features(Dictionary.random(64, 8, k=3), "post_mlp", layer=0)]
    edges = edges_of(model, features=features, keep=2)
    return edges, wb.circuit_score(model, RAGGED, CORRUPT, edges[edges.edge % 9 > 0], metric=METRIC, features=features)


use(
    "edge_attribution",
    feature_nodes=feature_circuit,
    by_position=lambda model: edges_of(model, steps=1, by_position=True, hooks=STEER),
    one_by_one=lambda model: edges_of(model, method="exact", edges=EDGES[1:3]),
)
use("circuit_score", means=lambda model: wb.circuit_score(model, RAGGED, CORRUPT, EDGES, metric=METRIC, rest="mean"))
use(
    "faithfulness",
    all_edges=lambda model: wb.faithfulness(model, RAGGED, CORRUPT, edges_of(model), metric=METRIC, sizes=10**4),
)
use("attribute_logits", parts=lambda model: wb.attribute_logits(model, RAGGED, METRIC, hooks=STEER))
use("matrices", folded=lambda model: wb.matrices(model, fold_norm=True).compute())
use("composition", keys=lambda model: wb.composition(model, "key", fold_norm=True))
use("unembed", one_direction=lambda model: wb.unembed(model, direction(0), fold_norm=True))
use("logit_lens", layers=lambda model: wb.logit_lens(model, RAGGED, top_k=2))


def generating(prompts=RAGGED, hooks=None, **options):
    def call(model):
        out = wb.generate(model, prompts, hooks() if hooks else None, **{"max_new_tokens": 4} | options)
        return out.token_ids, out.log_probs, out.activations

    return call


def with_a_draft(model):
    draft = placed("cpu" if model.device.type == "cpu" else "one device", "qwen2")
    return generating(RAGGED[:1], lambda: STEER, draft=draft, capture="post_mlp", max_new_tokens=8)(model)


def stop_at_even_tokens(ids, scores, **_):
    return ids[:, -1] % 2 == 0


SAMPLING = {"do_sample": True, "seed": 3, "top_p": 0.9, "temperature": 0.8}
use(
    "generate",
    ragged_rows=generating(batch_size=3, log_probs=True),
    shared_prefixes=mock.patch.object(sharing, "LEAST_SPARED_ELSEWHERE", 64)(
        generating(PREFIXED, capture="post_mlp", batch_size=3)
    ),
    sampling=generating(num_return_sequences=2, log_probs=True, repetition_penalty=1.2, **SAMPLING),
    patterns=generating(hooks=lambda: PATTERN_EDIT, capture=PATTERNS),
    edits=generating(hooks=every_edit),
    function=generating(hooks=lambda: FUNCTION, **SAMPLING),
    stopping=generating(
        stop_strings=["a", "Q"],
        stopping_criteria=StoppingCriteriaList([stop_at_even_tokens]),
        logits_processor=LogitsProcessorList([lambda ids, scores: scores.roll(1, 1)]),
    ),
    beams=generating(hooks=lambda: STEER, num_beams=2, capture=PATTERNS, log_probs=True),
    transformers_loop=generating(use_cache=False, capture=PATTERNS, log_probs=True, **SAMPLING),
    draft=with_a_draft,
)
use(
    "steering_sweep",
    strengths=lambda model: wb.steering_sweep(
        model, PREFIXED[:2], "post_mlp", direction(0), [0, 1, -2], layers=2, max_new_tokens=4
    ),
)
use("profile", methods=lambda model: wb.profile(model, 4, 3, 2, methods=["greedy", "beam"], repeats=1)["digest"])


@functools.cache
def dictionaries():
    """They are on the CPU. One writes on the second half of a model what it reads there, and keeps state."""
    sae = wb.Features(Dictionary.random(64, 80, k=4), "attn_weighted_values", 1)
    return sae, wb.Features(Normalising(), "pre_mlp", 3, "mlp_residual", centre=True)


def feature_edits():
    sae, transcoder = dictionaries()
    steering, clamping = wb.steer(sae, features=[1, 2], positions=-1), wb.clamp(transcoder, features=3, value=2.0)
    return [steering, wb.ablate(sae, features=range(9)), clamping, wb.splice(transcoder, positions=[1, 2])]


use("splice", features=lambda model: generating(hooks=feature_edits, capture=list(dictionaries()))(model))


def served(model):
    request = {"model": "steered", "prompt": ["the cat", "the dog sat"], "max_tokens": 4, "seed": 1, "logprobs": 2}
    request |= {"echo": True, "presence_penalty": 0.5, "logit_bias": {"9": 2}}
    edited = {"edits": [wb.ablate("post_act", 3, neurons=[1], positions=-1).to_json()], "capture": ["post_mlp"]}
    with wb.serve(model, {"steered": STEER}) as server:
        replies = [send(server, "/v1/completions", body) for body in (request, request | edited)]
    assert [status for status, _ in replies] == [200, 200], replies
    return [reply["choices"] for _, reply in replies]


use("serve", completions=served)


def attached(model):
    ids = IDS.to(model.device)
    gradients = wb.Hook("post_mlp", lambda x, ctx: ctx.log(gradient=x), backward=True)
    with wb.PrecomputeContext(hooks=[*every_edit(), PATTERN_EDIT, FUNCTION, gradients]).attach(model) as pctx:
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3, do_sample=False)
        loss = model(ids, labels=ids).loss
        return tokens, loss, torch.autograd.grad(loss, model.get_input_embeddings().weight), pctx.logs


use("PrecomputeContext.attach", decoding_and_backward=attached)


def watched(model):
    ids, optimizer = IDS.to(model.device), torch.optim.SGD(model.parameters(), lr=0.0)
    options = {"every": 1, "stats": ["weights", "gradients", "post_mlp"]}
    with tempfile.TemporaryDirectory() as root:
        with wb.Run({}, root) as run, run.watch(model, optimizer, **options):
            (loss := model(ids, labels=ids).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(0, loss=loss)
            run.save("bias", model.model.norm.weight)
        history = run.history().drop_vars("time").load()
        return history[[name for name in history if name == "loss" or "/" in name]], wb.open_run(run.path).load(
            "bias"
        ).load()


use("Run.watch", statistics=watched)


def predictor(model):
    """Eigenvectors have no fixed sign, so their product is compared."""
    fitted = wb.fit_predictor(model, wb.capture(model, random_ids(8, 32), "pre_mlp"), rank=64)
    return fitted["down"].astype(float).dot(fitted["up"].astype(float), "rank").round(0), fitted["offset"]


use("fit_predictor", full_rank=predictor)


def trained_and_evaluated(model):
    acts = wb.capture(model, RAGGED, ["pre_mlp", "mlp_residual"], layers=[2])
    sae = wb.train_features(acts, "pre_mlp", writes="mlp_residual", width=16, k=4, steps=2, device=model.device)
    return sae.directions, wb.evaluate_features(model, sae, RAGGED).drop_vars("loss_recovered")


use("evaluate_features", after_training=trained_and_evaluated)


def loaded_again(model):
    moved = wb.load(copy.deepcopy(placed("cpu")), device=model.device)
    return wb.score(moved, RAGGED, METRIC)


use("load", a_loaded_model=loaded_again)
