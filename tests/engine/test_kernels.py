"""The faster products are torch's own but for rounding, on any processor that has them."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.by_hand import close
from workbench.engine import kernels


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@settings(max_examples=100)
@given(st.integers(1, 6), st.integers(1, 12), st.integers(1, 12), st.integers(1, 3), st.tuples(*[st.booleans()] * 4))
def test_a_product_of_few_rows(rows, inputs, outputs, threads, case):
    is_conv1d, has_bias, is_strided, has_avx512 = case
    weight = torch.randn(inputs, outputs).T if is_conv1d else torch.randn(outputs, inputs)
    x, bias = torch.randn(2, rows, 1, inputs, 1 + is_strided)[1, ..., 0], torch.randn(outputs) if has_bias else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        patch.setattr(kernels, "_HAS_AVX512", has_avx512)
        result = kernels._product(x, weight, bias)
    close(result, F.linear(x, weight, bias))
    assert result.is_contiguous()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_a_model_may_write_to_a_product_that_has_a_gradient():
    x, weight = torch.randn(2, 3, 8, requires_grad=True), torch.randn(5, 8)
    result = kernels._FrozenLinear.apply(x, weight, None).mul_(2)
    close(torch.autograd.grad(result.sum(), x)[0], 2 * weight.sum(0).expand_as(x))
