"""Workers look spans up with the tokenizer of their own copy of the model."""

import pytest
import xarray as xr

import workbench as wb
from tests.experiments.test_selections import GREEDY, NAMES, TEXTS, model_of, steer


def test_spans_on_workers(client):
    model, span = model_of("llama"), wb.span(NAMES)
    # Nobody has read a stream's samples before they reach a worker.
    found, expected = (
        wb.capture(model, iter(TEXTS), "post_mlp", hooks=steer(span), client=each) for each in (client, None)
    )
    xr.testing.assert_allclose(found, expected, atol=1e-4)
    found, expected = (wb.generate(model, TEXTS, steer(span), client=each, **GREEDY) for each in (client, None))
    assert found.token_ids == expected.token_ids
    with pytest.raises(ValueError, match="Sample 2 does not contain the span 'Bo'"):
        wb.capture(model, iter(TEXTS), "post_mlp", hooks=steer(wb.span("Bo")), client=client)
