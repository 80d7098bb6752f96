"""Every experiment gives on workers what it gives here."""

import pytest
import xarray as xr

import workbench as wb
from tests.execution.test_session import CALLS, HOOK


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_result_is_that_of_one_process(client, model, rows, call):
    with wb.PrecomputeContext(hooks=wb.ablate("post_act", 1, neurons=range(40))).attach(model):
        there, here = (call(model, rows[:12], hooks=HOOK, batch_tokens=60, client=where) for where in (client, None))
    xr.testing.assert_allclose(there, here, atol=1e-4)


def test_sampling_on_workers(client, model, rows):
    def sampled(**options):
        return wb.generate(model, [rows[0]] * 4, do_sample=True, max_new_tokens=6, batch_size=2, **options).token_ids

    for texts in (seeded := sampled(seed=1, client=client), sampled(client=client)):
        assert texts[:2] != texts[2:]
    assert seeded == sampled(seed=1)
    with pytest.raises(ValueError, match="streamer cannot follow"):
        sampled(client=client, streamer=object())
