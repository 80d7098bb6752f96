import pytest
import torch

import workbench as wb
from tests.tiny import tiny_model


def test_a_profile_covers_the_grid_and_its_figures_fit_together():
    resident, model = tiny_model("llama"), wb.offload(tiny_model("llama"), 200_000, device="cpu")
    found, plain = (wb.profile(m, [3, 9], 4, [1, 2], methods=["greedy", "sampling", "beam"]) for m in (model, resident))
    assert found["per_token"].sizes == {"method": 3, "prompt_length": 2, "new_tokens": 1, "batch_size": 2, "repeat": 2}
    total = found["first_token"] + 3 * found["per_token"]
    assert (found["tokens_per_second"] * total / found["batch_size"]).values == pytest.approx(4)
    assert found["digest"].equals(plain["digest"])
    assert len(set(found["digest"].isel(prompt_length=1, batch_size=1).values.ravel())) == 3
    assert (found["bytes_moved"] >= 4 * model.offloading.streamed).all()
    assert not plain["bytes_moved"].any()
    assert (found["peak_memory"] > 1e8).all()

    figure = wb.views.generation_profile(found)
    assert figure.axes[0].lines[0].get_ydata() == pytest.approx(
        1e3 * found["first_token"][0, :, 0, 0].median("repeat").values
    )


def test_repeats_that_disagree_and_bad_grids_are_errors(llama):
    with pytest.raises(RuntimeError, match="different tokens"):
        wb.profile(llama, 3, 4, hooks=wb.Hook("logits", lambda x, _: torch.rand_like(x)))
    for arguments, message in (((250, 7), "context holds 256"), ((0, 1), "at least 1")):
        with pytest.raises(ValueError, match=message):
            wb.profile(llama, *arguments)
