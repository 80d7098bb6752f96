import torch

from workbench.cluster import Workers


def test_tasks_that_draw_repeat_with_the_clients_seed(client, model):
    def drawn(seed):
        torch.manual_seed(seed)
        with Workers(client, model).map("draw", lambda *_: torch.rand(()).item(), range(6), draws=True) as results:
            return list(results)

    first = drawn(0)
    assert len(set(first)) == 6
    assert drawn(0) == first
    assert not set(drawn(1)) & set(first)
