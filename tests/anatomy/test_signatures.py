from typing import TYPE_CHECKING

from torch import nn

import workbench as wb
from tests.by_hand import close
from tests.tiny import random_ids, tiny_model

if TYPE_CHECKING:
    from torch import Tensor


class Same(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * 1


def fifth(logits: Tensor) -> Tensor:
    return logits[:, 5]


def test_users_annotations_may_name_what_is_not_imported():
    model, ids = tiny_model("llama"), random_ids(2, 4)
    model.model.layers[0].mlp.act_fn = Same()
    expected = model(ids, output_hidden_states=True)
    close(wb.capture(model, ids, "post_mlp", layers=0)["post_mlp"].values[0], expected.hidden_states[1].flatten(0, 1))
    close(wb.score(model, ids, wb.Metric(fifth, position=-1)).values, expected.logits[:, -1, 5])
