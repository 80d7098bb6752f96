import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.by_hand import close
from tests.hooks.edits.cases import LAYER, PROMPTS, normal, run_plainly, without
from tests.hooks.edits.test_every_edit import model_of

IDS = PROMPTS[1]


def under(edit, variable="post_mlp", layer=LAYER):
    return torch.tensor(wb.capture(model_of(), IDS, variable, layer, hooks=edit)[variable].values[0])


@given(rank=st.integers(1, 64), more=st.integers(0, 9), seed=st.integers(0, 99), is_trained=st.booleans())
def test_only_the_span_of_the_directions_matters(rank, more, seed, is_trained):
    basis = normal(rank, 64, seed=seed)
    form = torch.cat([basis, normal(more, rank) @ basis, torch.zeros(1, 64)])
    form = (form * 10 ** (3 * normal(len(form), 1))).flip(0).requires_grad_(is_trained)
    close(under(wb.project_out("post_mlp", form, LAYER)), without(under(None), basis))


def test_the_forms_in_which_directions_are_given():
    directions, x = normal(2, 64), under(None)
    labelled = xr.DataArray(directions.numpy(), dims=["component", "hidden"]).assign_coords(layer=LAYER)
    by_layer = xr.concat([labelled, labelled.assign_coords(layer=3) + 1], "layer")
    for form in (
        list(directions),
        directions.tolist(),
        directions.numpy()[::-1],
        labelled.T,
        list(labelled),
        by_layer,
    ):
        close(under(wb.project_out("post_mlp", form, LAYER)), without(x, directions))
    assert wb.project_out("post_mlp", by_layer).layers == (LAYER, 3)
    close(under(wb.project_out("post_mlp", by_layer), layer=3) @ (directions + 1).T, torch.zeros(len(IDS), 2))
    close(under(wb.project_out("model.layers.1", directions)), without(x, directions))


def test_each_head_is_projected_and_clamped_on_its_own():
    name, own = "attn_weighted_values", normal(2, 4, 16)
    x = under(None, name)
    for form, of_head in [
        (own, lambda head: own[:, head]),
        (own[0], lambda head: own[:1, head]),
        (own[0, 0], lambda _: own[:1, 0]),
        (xr.DataArray(own[0].numpy(), dims=["component", "head_dim"]), lambda _: own[0]),
    ]:
        edit = wb.project_out(name, form, heads=[(LAYER, 0), (LAYER, 3)])
        expected = [without(x[:, head], of_head(head)) if head in (0, 3) else x[:, head] for head in range(4)]
        for each in (edit, wb.Edit.from_json(edit.to_json())):
            close(under(each, name), torch.stack(expected, 1))
    clamped = under(wb.clamp(name, own[0], 2.0, LAYER), name)
    close((clamped * own[0]).sum(-1), 2 * own[0].norm(dim=-1).expand(len(IDS), -1))


def clamp_by_hand(x, direction, value):
    unit = direction / direction.norm()
    return x + (value - x @ unit)[:, None] * unit


@pytest.mark.parametrize(
    ("starts", "make", "by_hand"),
    [
        ([normal(3, 64)], lambda d: wb.project_out("post_mlp", d, LAYER), without),
        ([torch.eye(64)[:3]], lambda d: wb.project_out("post_mlp", d, LAYER), without),
        (normal(2, 64), lambda *d: wb.project_out("post_mlp", d, LAYER), lambda x, *d: without(x, torch.stack(d))),
        ([normal(64), torch.tensor(2.0)], lambda *form: wb.clamp("post_mlp", *form, LAYER), clamp_by_hand),
        (
            [normal(2, 64)],
            lambda v: wb.replace("post_mlp", v, LAYER, [1, 0]),
            lambda x, v: torch.cat([v.flip(0), x[2:]]),
        ),
    ],
)
def test_an_edit_is_trained_as_in_plain_torch(starts, make, by_hand):
    model = model_of()
    ours, theirs = ([start.clone().requires_grad_() for start in starts] for _ in range(2))
    pctx, optimizer = wb.PrecomputeContext(hooks=make(*ours)), torch.optim.SGD(ours + theirs, 0.5)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.tensor([IDS]), pctx=pctx).logits.square().mean().backward(inputs=ours)
        run_plainly(model, IDS, lambda x: by_hand(x, *theirs))[1].square().mean().backward(inputs=theirs)
        for own, other in zip(ours, theirs, strict=True):
            assert own.grad.any()
            close(own.grad, other.grad, 1e-5)
        optimizer.step()


def test_autocast_does_not_round_a_projection():
    directions, kept = normal(2, 64), []
    hooks = [wb.project_out("post_mlp", directions, LAYER), wb.Hook("post_mlp", lambda x, _: kept.append(x), LAYER)]
    with torch.autocast("cpu"), torch.no_grad():
        model_of()(torch.tensor([IDS]), pctx=wb.PrecomputeContext(hooks=hooks))
    assert (kept[0] @ directions.T).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wb.project_out("post_mlp", normal(64, 2)), r"shape \(64, 2\), but one token of post_mlp has \(64,\)"),
        (lambda: wb.project_out("query_states", normal(3, 16)), r"\(direction, head or 1, width\)"),
        (lambda: wb.project_out("post_mlp", [normal(64), normal(8)]), "differ in shape"),
        (lambda: wb.project_out("post_mlp", np.zeros(64)), "points nowhere"),
        (lambda: wb.project_out("post_mlp", []), "empty"),
        (lambda: wb.project_out("post_mlp", normal(64) / 0), "NaN or infinity"),
        (lambda: wb.project_out("attn_probs", normal(9)), "no directions"),
        (lambda: wb.clamp("post_mlp", 1.0, 1.0), "must be a vector"),
        (lambda: wb.clamp("post_mlp", normal(2, 64), 1.0), "a clamp has one"),
        (lambda: wb.clamp("post_mlp", normal(64), np.inf), "`value` holds NaN or infinity"),
    ],
)
def test_bad_directions_are_told_why(make, message):
    with pytest.raises(ValueError, match=message):
        under(make())


def test_a_direction_leaves_what_each_head_adds_to_the_stream():
    directions = xr.DataArray(normal(4, 64).numpy(), dims=["component", "hidden"])
    found = under(wb.project_out("head_output", directions, LAYER), "attn_residual")
    close(found, without(under(None, "attn_residual"), normal(4, 64)))
