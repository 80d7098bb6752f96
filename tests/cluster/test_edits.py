"""Every kind of edit does on workers what it does here, and marks the same tokens."""

import xarray as xr

import workbench as wb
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
