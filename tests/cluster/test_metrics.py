"""Long answers, sets, losses and arithmetic give on workers what they give here."""

import xarray as xr

import workbench as wb


def test_the_result_is_that_of_one_process(client, model, rows):
    clean = [[5, *ids] for ids in rows[:8]]
    corrupt = [[6, *ids[1:]] for ids in clean]
    own = wb.Metric(lambda logits: logits.max(-1).values, position=0)
    metric = wb.log_prob([ids[:3] for ids in clean]) - wb.log_prob(wb.any_of([[[7, 8], [9]]])) + wb.loss() * own
    for call in (
        lambda **options: wb.score(model, clean, metric, **options),
        lambda **options: wb.capture(model, clean, "post_mlp", metric=metric, **options),
        lambda **options: wb.patch(model, clean, corrupt, "post_mlp", positions=[0, -1], metric=metric, **options),
    ):
        xr.testing.assert_allclose(call(client=client, batch_tokens=60), call(), rtol=1e-3, atol=1e-3)
