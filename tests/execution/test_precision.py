"""A 16-bit model gives the results of its float32 copy. tests/cluster and tests/devices do so on workers and ranks."""

import copy
import threading

import accelerate
import peft
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import workbench as wb
from tests.tiny import random_ids, tiny_model
from tests.weights.test_offload import offloaded
from workbench.anatomy import widening

CLEAN = [ids[: 5 + row].tolist() for row, ids in enumerate(random_ids(2, 6))]
CORRUPT = [[row[0], 3, *row[2:]] for row in CLEAN]
METRIC = wb.logit_diff(5, 9)
CALLS = {
    "score": lambda model, **more: wb.score(model, CLEAN, wb.log_prob(5), **more),
    "patch": lambda model, **more: wb.patch(
        model, CLEAN, CORRUPT, "attn_weighted_values", ["layer", "head"], metric=METRIC, **more
    ),
    "attribution": lambda model, **more: wb.patch(
        model, CLEAN, CORRUPT, "pre_block", metric=wb.log_prob(5), method="attribution", **more
    ),
    "path_patch": lambda model, **more: wb.path_patch(
        model, CLEAN, CORRUPT, "key_states", [(1, 0)], metric=METRIC, **more
    ),
    "attribute_logits": lambda model, **more: wb.attribute_logits(model, CLEAN, METRIC, **more),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def narrow(kind="llama", dtype=torch.bfloat16, **options):
    return tiny_model(kind, num_hidden_layers=2, **options).to(dtype)


def contents(model):
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: (type(x), x.dtype, x.device, x.grad) for name, x in tensors}


def same(found, expected):
    """Rounding to float16 anywhere would show as about 1e-3."""
    xr.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    assert found.attrs["precision"] == "float32"


def gives_float32_results(model, wide=None, calls=CALLS, **more):
    wide, before = wide or copy.deepcopy(model).float(), contents(model)
    for name in calls:
        same(CALLS[name](model, **more), CALLS[name](wide))
    assert contents(model) == before


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        ("gpt2", torch.float16, {}),
        ("llama", torch.bfloat16, {"attn_implementation": "eager"}),  # a mask in the weights' type
        ("gpt_neox", torch.float16, {}),
        ("opt", torch.float16, {}),
        ("gemma2", torch.bfloat16, {"hidden_size": 48}),  # a scale that is cast to the embedding's type
        ("bloom", torch.bfloat16, {}),
        ("gptj", torch.float16, {}),
        ("mixtral", torch.bfloat16, {}),
        ("gpt_oss", torch.bfloat16, {}),
        ("ctrl", torch.float16, {}),  # it stores a buffer in the type of the stream
    ],
)
def test_results_are_those_of_the_float32_model(kind, dtype, options):
    gives_float32_results(narrow(kind, dtype, **options))


@pytest.mark.parametrize("experts", ["eager", "batched_mm"])
def test_each_way_to_run_experts(experts):
    model = narrow("qwen3_moe", torch.float16)
    model.set_experts_implementation(experts)
    gives_float32_results(model, calls=["attribution"])


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_adapters(options):
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)
    gives_float32_results(peft.get_peft_model(narrow(), config).eval(), calls=["patch", "attribution"])


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_offloaded_models_bring_no_more_weights_than_in_16_bits(kind, tmp_path):
    narrow(kind).save_pretrained(tmp_path)
    model = offloaded(tmp_path, dtype="bfloat16")
    gives_float32_results(model, wb.load(tmp_path), batch_tokens=8)  # several passes in lockstep
    moved = [model.offloading.bytes_moved]
    for precision in ("float32", "model"):
        CALLS["score"](model, precision=precision)
        moved.append(model.offloading.bytes_moved)
    assert 0 < moved[1] - moved[0] <= 1.2 * (moved[2] - moved[1])


def test_active_neurons(tmp_path):
    narrow().save_pretrained(tmp_path)
    dense = wb.load(tmp_path)
    neurons = wb.ActiveNeurons(wb.fit_predictor(dense, wb.capture(dense, random_ids(16, 32), "pre_mlp"), 16), 10)
    sparse, wide = (offloaded(tmp_path, 20_000, dtype=dtype, neurons=neurons) for dtype in ("bfloat16", "float32"))
    gives_float32_results(sparse, wide, ["score", "attribution"])


def test_weights_that_accelerate_offloads_keep_their_type():
    model = narrow()
    wide = copy.deepcopy(model).float()
    gives_float32_results(accelerate.cpu_offload(model, "cpu", offload_buffers=True), wide, ["patch", "attribution"])


def test_a_checkpointed_block_is_computed_again_in_float32():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = narrow()
    wide = copy.deepcopy(model).float()
    model.model.layers[1].mlp = checkpoint_wrapper(model.model.layers[1].mlp)
    gives_float32_results(model, wide, ["attribution"])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("EleutherAI/pythia-70m", "float16"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16")],
)
def test_real_models(name, dtype):
    model = wb.load(name, dtype=dtype, device="cpu")
    prompts = [f"When John and Mary went out, {giver} gave the bag to" for giver in ("John", "Mary")]

    def heads():
        metric, over = wb.logit_diff(" Mary", " John"), ["layer", "head"]
        return wb.patch(model, *prompts, "attn_weighted_values", over, layers=-2, metric=metric)

    widened = heads()
    model.float()
    xr.testing.assert_allclose(widened, heads(), atol=2e-3)  # in 16 bits, the error is 0.1 to 1


class Float32Memory(TorchDispatchMode):
    """Follows the float32 tensors that are made inside."""

    def __init__(self):
        super().__init__()
        self.live, self.peak, self.largest = {}, 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor}:
            return NotImplemented
        result = op(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.dtype == torch.float32:
            storage = result.untyped_storage()
            self.live = {key: pair for key, pair in self.live.items() if not pair[0].expired()}
            self.live[storage.data_ptr()] = torch.multiprocessing.reductions.StorageWeakRef(storage), storage.nbytes()
            self.peak = max(self.peak, sum(size for _, size in self.live.values()))
            self.largest = max(self.largest, storage.nbytes())
        return result


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mixtral"])
def test_no_copy_of_the_weights_is_kept_even_for_the_backward_pass(kind, monkeypatch):
    monkeypatch.setattr(widening, "_BLOCK", 1 << 16)
    sizes = {"n_inner": 2048} if kind == "gpt2" else {"intermediate_size": 2048}
    model = narrow(kind, hidden_size=256, vocab_size=2048, **sizes)

    def estimate(model):
        return wb.patch(model, [[4, 5]], [[6, 5]], "pre_block", metric=wb.log_prob(5), method="attribution")

    same(estimate(model), estimate(copy.deepcopy(model).float()))
    with Float32Memory() as memory:
        estimate(model)
    largest = 4 * max(weight.numel() for weight in model.parameters())
    assert memory.largest <= (largest / 6 if kind == "mixtral" else 4 << 16)  # one expert, or one block
    assert memory.peak < largest / 2


@given(st.integers(1, 9), st.integers(1, 40), st.integers(1, 40), st.integers(1, 300), st.booleans(), st.booleans())
def test_products_by_blocks_and_their_gradients(rows, inputs, outputs, block, has_bias, is_transposed):
    weight = nn.Parameter(torch.randn(outputs, inputs).half())
    bias, x = torch.randn(outputs).half() if has_bias else None, torch.randn(rows, inputs, requires_grad=True)
    expected = F.linear(x, weight.float(), bias.float() if has_bias else None)
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(widening, "_BLOCK", block)
        with widening.widening():
            found = x @ weight.T + (bias if has_bias else 0) if is_transposed else F.linear(x, weight, bias)
        gradients = [torch.autograd.grad(y.square().sum(), x) for y in (found, expected)]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


@each_call
def test_the_models_own_precision_is_recorded_and_others_are_refused(call):
    model = narrow()
    fast, exact = call(model, precision="model"), call(model)
    assert fast.attrs["precision"] == "bfloat16"
    with pytest.raises(AssertionError):
        xr.testing.assert_allclose(fast, exact, rtol=1e-4, atol=1e-4)
    xr.testing.assert_allclose(fast, exact, atol=0.15)
    for wrong in ("bfloat16", "float64", torch.float32, None):
        with pytest.raises(ValueError, match="`precision` is 'float32' or 'model', not"):
            call(model, precision=wrong)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_wide_models_are_run_as_they_are(dtype):
    seen = []
    hook = wb.Hook("post_mlp", lambda x, _: seen.append((x.dtype, torch.ones(1).half().dtype)))
    scores = CALLS["score"](narrow(dtype=dtype), hooks=hook)
    assert (set(seen), f"torch.{scores.attrs['precision']}") == ({(dtype, torch.float16)}, str(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_holds_only_in_the_models_own_precision(dtype):
    model = narrow(dtype=dtype)
    expected = CALLS["patch"](model)
    with torch.autocast("cpu", torch.bfloat16):
        same(CALLS["patch"](model), expected)
        assert CALLS["patch"](model, precision="model").attrs["precision"] == "bfloat16"
        assert torch.is_autocast_enabled("cpu")


def test_hooks_may_use_16_bit_tensors_of_their_own():
    model, matrix, total = narrow(), torch.randn(64, 64).bfloat16() / 8, torch.zeros(2, dtype=torch.bfloat16)

    def hooks(matrix):
        def mixed(x, _):
            total[1:].add_(1)
            assert matrix.numpy().dtype == "float32"
            return x.half().float() @ matrix

        backward = wb.Hook("pre_mlp", lambda gradient, _: gradient @ matrix, backward=True)
        return [wb.Hook("post_mlp", mixed, layers=0), backward, wb.steer("post_mlp", matrix[0], 1)]

    with wb.PrecomputeContext(hooks=hooks(matrix)).attach(model):
        found = CALLS["attribution"](model)
    passes = total.tolist()
    same(found, CALLS["attribution"](copy.deepcopy(model).float(), hooks=hooks(matrix.float())))
    assert 2 * passes[1] == total[1] > 0 == passes[0]


def test_other_threads_and_calls_from_a_hook_see_the_model_as_it_is():
    model, seen = narrow(), []

    def look():
        seen.append((model.dtype, model(torch.tensor(CLEAN[:1])).logits.dtype))

    def meanwhile(x, _):
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        assert CALLS["score"](model, precision="model").equals(fast)
        assert x.dtype == model.dtype == torch.float32

    fast = CALLS["score"](model, precision="model")
    same(CALLS["score"](model, hooks=wb.Hook("post_mlp", meanwhile, layers=0)), CALLS["score"](model))
    look()
    assert set(seen) == {(torch.bfloat16, torch.bfloat16)}


class Int8Linear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight = nn.Parameter((linear.weight * 100).to(torch.int8), requires_grad=False)

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype)) / 100


class Around(nn.Module):
    def __init__(self, linear, function):
        super().__init__()
        self.linear, self.function = linear, function

    def forward(self, x):
        return self.function(self.linear, x)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (Int8Linear, "up_proj.weight is quantised"),
        (lambda f: Around(f, lambda f, x: f(x.bfloat16()).to(x.dtype)), "up_proj rounds its values to 16 bits"),
        (lambda f: Around(f, lambda f, x: f(x) * bool(f.weight.data_ptr())), "up_proj raised .*memory of a 16-bit"),
    ],
)
def test_what_cannot_be_widened_is_refused(layer, reason):
    model = narrow()
    mlp = model.model.layers[1].mlp
    mlp.up_proj = layer(mlp.up_proj)
    for call in CALLS.values():
        with pytest.raises(ValueError, match=f"layers.1.mlp.{reason}.*precision='model'"):
            call(model)
    assert model.dtype == torch.bfloat16
    assert CALLS["score"](model, precision="model").notnull().all()


def test_flash_attention_is_refused():
    model = narrow()
    model.config._attn_implementation_internal = "flash_attention_2"
    with pytest.raises(ValueError, match=r"set_attn_implementation.*precision='model'"):
        CALLS["score"](model)


def test_data_parallel_is_refused():
    model = nn.DataParallel(narrow())
    model.device_ids = [0, 1]
    with pytest.raises(ValueError, match=r"DataParallel.*model\.module"):
        CALLS["score"](model)


def test_a_call_in_inference_mode():
    model = narrow()
    expected = CALLS["attribution"](copy.deepcopy(model).float())
    with torch.inference_mode():
        same(CALLS["attribution"](model), expected)
