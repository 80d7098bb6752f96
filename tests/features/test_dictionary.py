import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.features.dictionary import Dictionary
from workbench.features.topk import largest


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from([7, 509, 1024, 1500]), st.integers(1, 7), st.integers(0, 70), st.booleans())
def test_the_largest_are_those_of_torch(width, k, rows, has_ties):
    scores = torch.randn(2, rows, width, generator=torch.Generator().manual_seed(rows))
    scores = scores.round() if has_ties else scores
    indices, values = largest(scores, k)
    assert torch.equal(values.sort(descending=True).values, scores.topk(k).values)
    assert torch.equal(scores.gather(-1, indices), values)
    assert (indices.sort().values.diff() > 0).all()


@pytest.mark.parametrize("k", [None, 3])
@pytest.mark.parametrize("shape", [(8,), (0, 8), (2, 300, 8)])
def test_sparse_and_dense_agree_with_the_formula(k, shape):
    module, x = Dictionary.random(8, 4096, k), torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = (x @ module.W_enc).relu()
    if k:
        expected = expected * (expected >= expected.topk(k).values[..., -1:])
    indices, values = module.encode_sparse(x)
    torch.testing.assert_close(module.encode(x), expected)
    torch.testing.assert_close(torch.zeros_like(expected).scatter(-1, indices, values), expected)
    for found in (module(x), module.decode(expected), module.decode_sparse(indices, values)):
        torch.testing.assert_close(found, expected @ module.W_dec, rtol=1e-4, atol=1e-3)


def test_the_gradient_reaches_the_input_through_the_active_features():
    module, x = Dictionary.random(8, 1024, 2), torch.randn(64, 8, requires_grad=True)
    features = module.encode(x)
    torch.testing.assert_close(torch.autograd.grad(features.sum(), x)[0], (features > 0).float() @ module.W_enc.T)


def test_what_does_not_fit_is_refused():
    weights = dict(Dictionary.random(4, 6).named_parameters())
    with pytest.raises(ValueError, match="These shapes make no dictionary"):
        Dictionary(**weights | {"W_enc": weights["W_dec"]})
    with pytest.raises(ValueError, match="from 1 to the width, 6"):
        Dictionary(**weights, k=7)
    with pytest.raises(ValueError, match="reads vectors of width 4"):
        Dictionary(**weights).encode(torch.zeros(2, 5))
    with pytest.raises(ValueError, match=r"normalises its input.*decode\(features, x\)"):
        Dictionary(**weights, normalise="layer_norm").decode(torch.zeros(6))


def test_few_active_features_decode_as_a_dense_product_does():
    module, features = Dictionary.random(6, 200), torch.zeros(2, 3, 200)
    torch.testing.assert_close(module.decode(features), torch.zeros(2, 3, 6))
    features[0, 1, [4, 199]], features[1, 1, 0] = 2.0, -3.0
    for some in (features, features.transpose(0, 1), features[0, 1], features[:0]):
        torch.testing.assert_close(module.decode(some), some @ module.W_dec)
    with pytest.raises(ValueError, match="has 200 features"):
        module.decode(features[..., :199])
