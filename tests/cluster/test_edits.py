"""Every kind of edit does on workers what it does here, and marks the same tokens."""

import xarray as xr

import workbench as wb
from tests.features.modules import Normalising, Plain
from tests.hooks.edits.cases import PROMPTS, cases_for
from tests.hooks.edits.test_every_edit import model_of


def test_the_result_is_that_of_one_process(client):
    model = model_of()
    for edit, _ in cases_for(model).values():
        there, here = (
            wb.capture(model, PROMPTS, "post_mlp", 3, hooks=edit, batch_tokens=9, client=where)
            for where in (client, None)
        )
        xr.testing.assert_allclose(there, here, atol=1e-4)


def test_dictionaries_travel_with_their_weights_as_they_are_now(client, model, rows):
    sae, transcoder = wb.Features(Normalising(), "post_mlp", 0), wb.Features(Plain(), "pre_mlp", 1, "mlp_residual")
    hooks = [wb.clamp(sae, features=7, value=3.0), wb.splice(transcoder), wb.Hook(transcoder, lambda x, ctx: x / 2)]
    for _ in range(2):
        there, here = (wb.capture(model, rows[:4], [sae, "logits"], hooks=hooks, client=c) for c in (client, None))
        xr.testing.assert_allclose(there, here, atol=1e-4)
        sae.module.encoder.weight.data *= 2
