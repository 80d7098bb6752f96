"""A call that an offloaded model refuses leaves every weight as it was."""

import copy

import peft
import pytest
import torch

import workbench as wb
from tests.tiny import random_ids, tiny_model

IDS = random_ids(2, 5)


def offloaded(model=None):
    model = wb.offload(model or tiny_model("llama"), 200_000, device="cpu", draft=False)
    assert set(model.offloading.plan["tier"]) == {"cpu", "disk"}
    return model


def other_state(part=lambda model: model):
    return part(tiny_model("llama", seed=1)).state_dict()


def step(model):
    model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(reversed(list(model.parameters())), 1.0).step()


def last_block(model):
    return model.model.layers[-1]


def assert_refused_whole(model, call):
    before = {name: (type(x), x.dtype, x.detach().clone()) for name, x in model.named_parameters()}
    with pytest.raises(RuntimeError, match="offloaded"):
        call(model)
    assert list(dict(model.named_parameters())) == list(before)
    for name, weight in model.named_parameters():
        assert (type(weight), weight.dtype) == before[name][:2]
        assert torch.equal(weight, before[name][2])


CALLS = {
    "load": lambda model: model.load_state_dict(other_state()),
    "assign": lambda model: model.load_state_dict(other_state(), assign=True),
    "load a block": lambda model: last_block(model).load_state_dict(other_state(last_block)),
    "load a wrapper": lambda model: torch.nn.Sequential(model).load_state_dict(other_state(torch.nn.Sequential)),
    "load a copy": lambda model: copy.deepcopy(model).load_state_dict(other_state()),
    "convert a block": lambda model: last_block(model).half(),
    "convert the blocks": lambda model: model.model.layers.to(torch.float64),
    "empty": lambda model: model.to_empty(device="cpu"),
    "share": lambda model: model.share_memory(),
    "resize": lambda model: model.resize_token_embeddings(140, mean_resizing=False),
    "step": step,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_refused_call_changes_nothing(name):
    assert_refused_whole(offloaded(), CALLS[name])


@pytest.mark.parametrize("method", ["merge_adapter", "merge_and_unload"])
def test_an_adapter_is_not_merged_in_part(method):
    config = peft.LoraConfig(target_modules="all-linear", r=1, init_lora_weights=False)
    assert_refused_whole(offloaded(peft.get_peft_model(tiny_model("llama"), config)), lambda m: getattr(m, method)())


def test_resident_weights_can_be_loaded_and_trained():
    models = offloaded(), tiny_model("llama")
    for model in models:
        model.load_state_dict({name: x + 1 for name, x in other_state().items() if x.ndim == 1}, strict=False)
        model.requires_grad_(False).model.norm.requires_grad_()
        step(model)
    torch.testing.assert_close(*(model(IDS).logits for model in models))
