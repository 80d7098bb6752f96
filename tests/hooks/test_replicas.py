"""Hooks under DataParallel. torch's own code makes the replicas, and two threads on the CPU stand for two GPUs."""

import copy
import gc
import importlib
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.runs.test_watch import norms, trainer_for
from tests.tiny import random_ids, tiny_model

IDS, VECTOR = random_ids(4, 6), torch.linspace(-1, 1, 64)


class OnTwoThreads(nn.DataParallel):
    def __init__(self, module):
        nn.Module.__init__(self)
        self.module, self.dim, self.device_ids, self.output_device = module, 0, [0, 1], 0
        self.src_device_obj, self.made = torch.device("cpu"), []

    def scatter(self, inputs, kwargs, device_ids):
        def half(x, index):
            return x.chunk(2)[index] if torch.is_tensor(x) else x

        return [[half(x, i) for x in inputs] for i in (0, 1)], [
            {name: half(x, i) for name, x in kwargs.items()} for i in (0, 1)
        ]

    def parallel_apply(self, replicas, inputs, kwargs):
        self.made += [weakref.ref(module) for replica in replicas for module in replica.modules()]
        has_gradients = torch.is_grad_enabled()

        def run(replica, args, options):
            with torch.set_grad_enabled(has_gradients):
                return replica(*args, **options)

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(run, replicas, inputs, kwargs))

    def gather(self, outputs, output_device):
        names = {"loss", "logits"} & set(outputs[0])
        return type(outputs[0])(**{name: torch.cat([torch.atleast_1d(x[name]) for x in outputs]) for name in names})


@pytest.fixture(autouse=True)
def _two_devices(monkeypatch):
    replication = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(
        replication,
        "_broadcast_coalesced_reshape",
        lambda xs, devices, detach: [[x.clone() for x in xs] for _ in devices],
    )
    monkeypatch.setattr(nn, "DataParallel", OnTwoThreads)


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("way", ["attached", "passed"])
def test_edits_reach_each_replica_and_its_gradients_and_no_replica_is_kept(way, checkpoints):
    model, plain = wb.load(tiny_model("llama").train()), tiny_model("llama").train()
    if checkpoints:
        model.gradient_checkpointing_enable()
    edits = [wb.steer("post_mlp", VECTOR, layers=1), wb.Hook("value_states", lambda x, _: 2 * x, layers=2)]
    pctx, both = wb.PrecomputeContext(hooks=edits), OnTwoThreads(model)
    plain.model.layers[1].register_forward_hook(lambda _, __, x: x + VECTOR)
    plain.model.layers[2].self_attn.v_proj.register_forward_hook(lambda _, __, x: 2 * x)
    plain(IDS, labels=IDS).loss.backward()
    gc.disable()
    try:
        if way == "attached":
            with pctx.attach(model):
                loss = both(IDS, labels=IDS).loss
        else:
            loss = both(IDS, labels=IDS, pctx=pctx).loss
        loss.mean().backward()
        del loss
        assert [module() for module in both.made if module() is not None] == []
    finally:
        gc.enable()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, plain)))


def test_replicas_run_themselves_and_follow_the_thread_that_made_them(llama):
    expected, both, originals = llama(IDS).logits, OnTwoThreads(llama), []
    llama.lm_head.register_forward_hook(lambda module, *_: originals.append(module is llama.lm_head))
    torch.testing.assert_close(both(IDS).logits, expected)
    with wb.PrecomputeContext(hooks=wb.ablate("logits")).attach(llama):
        assert not both(IDS).logits.any()
        with wb.isolated():
            torch.testing.assert_close(both(IDS).logits, expected)
    assert not any(originals)


def test_hooks_on_the_wrapper_are_refused(llama):
    both, pctx = OnTwoThreads(llama), wb.PrecomputeContext(hooks=wb.Hook("module.lm_head", lambda x, _: x * 0))
    with pytest.raises(ValueError, match=r"model inside it, which is its \.module"), pctx.attach(both):
        both(IDS)


@pytest.mark.parametrize("prepared", [lambda model: model, wb.load], ids=["plain", "loaded"])
def test_the_trainer_on_two_gpus_records_what_it_does_on_one(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, histories = tiny_model("llama"), []
    for gpus in (1, 2):
        with wb.Run({"gpus": gpus}) as run:
            trainer = trainer_for(prepared(copy.deepcopy(model)), run, norms())
            trainer.args._n_gpu, trainer.args.per_device_train_batch_size = gpus, 2 // gpus
            trainer.train()
        histories.append(run.history())
    one, two = histories
    assert trainer.model_wrapped.made
    for name in ("loss", "activations/std", "activations/max", "gradients/norm", "weights/norm"):
        np.testing.assert_allclose(two[name], one[name], 1e-4, err_msg=name)
    assert (one.sizes["repeat"], two.sizes["repeat"]) == (2, 4)
    for name in ("norm", "grad"):
        np.testing.assert_allclose((two[name] ** 2).sum("repeat"), (one[name] ** 2).sum("repeat"), 1e-4)
