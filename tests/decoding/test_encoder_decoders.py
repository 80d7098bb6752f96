"""Generation and hooks on models with an encoder and a decoder, against transformers and torch's own hooks."""

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, BartConfig, T5Config

import workbench as wb
from tests.by_hand import close
from tests.tiny import random_ids, small_config

PROMPTS = [random_ids(1, length, seed)[0].tolist() for seed, length in enumerate([4, 9, 6])]
VECTOR = torch.linspace(-9, 9, 64)
PATHS = {
    "t5": ("encoder.block.1", "decoder.block.1", "decoder.block.2.layer.1.EncDecAttention.v"),
    "bart": ("model.encoder.layers.1", "model.decoder.layers.1", "model.decoder.layers.2.encoder_attn.v_proj"),
}


@pytest.fixture(params=[T5Config, BartConfig])
def model(request):
    config = small_config(request.param, is_decoder=False, d_kv=16, decoder_start_token_id=2, forced_eos_token_id=None)
    model = AutoModelForSeq2SeqLM.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.normal_(std=0.12) if weight.ndim > 1 else None
    return wb.load(model)


def alone(model, **options):
    return [model.generate(torch.tensor([row]), **options)[0, 1:].tolist() for row in PROMPTS]


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"forced_bos_token_id": 9}, {"encoder_no_repeat_ngram_size": 1}]
)
def test_the_new_tokens_are_the_decoders(model, options):
    options = options | {"max_new_tokens": 6}
    assert wb.generate(model, PROMPTS, **options).token_ids == alone(model, **options)


def test_a_decoder_may_be_given_its_first_tokens(model):
    first, options = torch.tensor([[5, 6], [7, 8], [9, 10]]), {"max_new_tokens": 3, "eos_token_id": None}
    out = wb.generate(model, PROMPTS, decoder_input_ids=first, batch_size=2, **options)
    for row, given, new in zip(PROMPTS, first, out.token_ids, strict=True):
        assert new == model.generate(torch.tensor([row]), decoder_input_ids=given[None], **options)[0, 3:].tolist()


def test_t5_translates():
    prompts = ["translate English to German: The house is small.", "translate English to German: Thank you."]
    assert wb.generate(wb.load("google-t5/t5-small"), prompts).texts == ["Das Haus ist klein.", "Vielen Dank."]


@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_positions_count_the_tokens_that_a_module_has_rows_for(model, part, options):
    path, options = PATHS[model.config.model_type][part], options | {"max_new_tokens": 5, "eos_token_id": None}

    def add(_, __, output):
        (output[0] if isinstance(output, tuple) else output)[:, 2] += VECTOR

    def add_once_there(module, args, output):
        return add(module, args, output) if args[0].shape[1] > 2 else None

    hook, ids, targets = wb.steer(path, VECTOR, positions=2), random_ids(2, 5), random_ids(2, 5, seed=1)
    with model.get_submodule(path).register_forward_hook(add_once_there):
        expected, logits = alone(model, use_cache=False, **options), model(ids, labels=targets).logits
    assert wb.generate(model, PROMPTS, hook, **options).token_ids == expected
    close(model(ids, labels=targets, pctx=wb.PrecomputeContext(hooks=hook)).logits, logits)


def test_a_decoder_hook_is_told_of_the_decoders_tokens(model):
    seen = []
    note = lambda _, ctx: seen.append([x.flatten().tolist() for x in (ctx.positions, ctx.token_ids, ctx.samples)])  # noqa: E731
    out = wb.generate(model, PROMPTS, wb.Hook("lm_head", note), max_new_tokens=3, eos_token_id=None)
    read = [[2] * 3, *map(list, zip(*out.token_ids, strict=True))]
    assert seen == [[[step] * 3, read[step], [0, 1, 2]] for step in range(3)]
    with pytest.raises(ValueError, match="two sequences"):
        wb.generate(model, PROMPTS, capture="lm_head")
