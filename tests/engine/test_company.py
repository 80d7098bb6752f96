"""A sample's result depends neither on the other samples, nor on earlier calls, nor on other threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
from transformers import NoRepeatNGramLogitsProcessor

import workbench as wb
from tests.by_hand import close
from tests.tiny import random_ids, tiny_model
from workbench.decoding.continuation import stream_of

ROWS = [[5, 50, 51, 7], [8, 50, 51, 9, 4], [11, 12, 13], [5, 50, 9]]
CORRUPT = [[3, *row[1:]] for row in ROWS]
VECTOR = torch.linspace(-3, 3, 64)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def assert_every_call_equals_the_plain_model(model, rows=ROWS, corrupt=CORRUPT):
    def run(row):
        return model(input_ids=torch.tensor([row])).logits[0]

    close(wb.capture(model, rows, "logits")["logits"], torch.cat(list(map(run, rows))))
    close(wb.score(model, rows, wb.logit(5)), [run(row)[-1, 5] for row in rows])
    effect, kept = wb.patch(model, rows, corrupt, "pre_block", metric=wb.logit(5), layers=0, positions=1), []

    def swap(_, args):
        kept.append(args[0])
        return (args[0].index_copy(1, torch.tensor([1]), kept[0][:, [1]]), *args[1:])

    block = next(module for path, module in model.named_modules() if path.endswith("layers.0"))
    for sample, pair in enumerate(zip(rows, corrupt, strict=True)):
        kept.clear()
        with block.register_forward_pre_hook(swap):
            close(effect[0, 0, sample], list(map(run, pair))[1][-1, 5])
    alone = [model.generate(input_ids=torch.tensor([row]), max_new_tokens=3)[0, len(row) :].tolist() for row in rows]
    assert wb.generate(model, rows, max_new_tokens=3).token_ids == alone


def test_activated_lora():
    options = {"alora_invocation_tokens": [50, 51], "task_type": "CAUSAL_LM", "init_lora_weights": False}
    model = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(target_modules=["v_proj", "down_proj"], **options))
    assert_every_call_equals_the_plain_model(model.eval())


class Steered(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.columns = inner, None

    def forward(self, x):
        return steered(self.inner(x), self.columns)


def steered(output, columns):
    if columns is not None:
        output[:, columns] += VECTOR
    return output


@pytest.mark.parametrize("layer", [1, 3])
@pytest.mark.parametrize("columns", [-1, 0, slice(2, None)])
@pytest.mark.parametrize("is_own_module", [True, False])
def test_a_module_that_changed_since_the_shortcuts_were_checked(monkeypatch, layer, columns, is_own_module):
    model = tiny_model("llama")
    mlp = model.model.layers[layer].mlp
    if is_own_module:
        mlp = model.model.layers[layer].mlp = Steered(mlp)
    else:  # it passes for transformers' own, so only the job's data can tell
        forward = type(mlp).forward
        monkeypatch.setattr(type(mlp), "forward", lambda self, x: steered(forward(self, x), vars(self).get("columns")))
    assert not any(wb.describe(model).shortcuts.values())
    mlp.columns = columns
    assert_every_call_equals_the_plain_model(model)
    assert_every_call_equals_the_plain_model(model, ROWS[:1], [[5, 3, 51, 7]])


def test_a_fallback_does_not_outlast_its_job(llama, monkeypatch):
    wb.describe(llama)
    kind, shapes, columns = type(llama.model.layers[0].mlp), [], [-1]
    forward = kind.forward
    monkeypatch.setattr(
        kind, "forward", lambda self, x: shapes.append(x.shape[1]) or steered(forward(self, x), columns[0])
    )
    wb.capture(llama, ROWS, "post_mlp", 0)
    assert shapes[-1] == 5
    columns[0] = None
    wb.capture(llama, ROWS, "post_mlp", 0)
    assert shapes[-1] > 5  # several samples in one row


ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
SWITCH = {"original_max_position_embeddings": 16}
RAGGED = [[5], [5, 6, 7, 8, 9, 10], [9, 9], list(range(20, 34)), list(range(20, 53)), list(range(3, 22))]


def assert_texts_are_those_of_each_prompt_alone(model, hooks=None, **options):
    options |= {"max_new_tokens": 5, "eos_token_id": None, "pad_token_id": 0}
    with wb.PrecomputeContext(hooks=hooks or ()).attach(model):
        alone = [model.generate(input_ids=torch.tensor([row]), **options)[0, len(row) :].tolist() for row in RAGGED]
    assert wb.generate(model, RAGGED, hooks, **options).token_ids == alone


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("phi3", {"rope_parameters": ROPE | SWITCH, "max_position_embeddings": 64} | SWITCH),
        ("llama4_text", {"floor_scale": 8, "attn_scale": 5.0}),
        ("reformer", {}),
        ("git", {}),
    ],
)
def test_generation_on_models_that_count_padding(kind, options):
    assert_texts_are_those_of_each_prompt_alone(tiny_model(kind, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"forced_bos_token_id": 77},
        {"sequence_bias": [[[5, 5, 77], 50.0], [[9, 9, 9, 78], 50.0]]},
        {"bad_words_ids": [[5, 5, token] for token in range(100)]},
        {"encoder_no_repeat_ngram_size": 2, "sequence_bias": [[[5], 50.0]]},
        {"logits_processor": [NoRepeatNGramLogitsProcessor(2)], "sequence_bias": [[[5], 50.0]]},
        {"prefix_allowed_tokens_fn": lambda _, ids: [len(ids)]},
        {"hooks": wb.ablate("post_mask_attn_weights", 0)},
        {"hooks": wb.Hook("post_mask_attn_weights", lambda x, _: torch.zeros_like(x), 0)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_generation_under_options_that_would_count_padding(llama, options):
    assert_texts_are_those_of_each_prompt_alone(llama, **options)


@pytest.mark.parametrize("loop", [{}, {"cache_implementation": "static"}], ids=["ours", "transformers"])
def test_prompts_share_a_batch_where_padding_does_no_harm_and_keep_their_numbers(llama, loop):
    rows, options = [], {"max_new_tokens": 2, "prefix_allowed_tokens_fn": lambda prompt, _: [10 + prompt]}
    hook = wb.Hook("logits", lambda x, ctx: rows.append(len(x)) if ctx.positions.min() else None)
    out = wb.generate(llama, RAGGED, hook, batch_size=4, top_k=None, **options, **loop)
    assert (rows, out.token_ids) == ([4, 2], [[10 + prompt] * 2 for prompt in range(6)])


def test_padding_is_no_part_of_a_stop_string(gpt2):
    options = {"max_new_tokens": 3, "stop_strings": "aaa", "prefix_allowed_tokens_fn": lambda *_: [64]}
    assert wb.generate(gpt2, ["a", "one two three"], **options).texts == ["aa", "aaa"]


def test_one_thread_does_not_turn_dropout_back_on_for_another():
    model, ids = tiny_model("gpt2"), random_ids(2, 6)
    expected, first_is_in, second_is_in = model(ids).logits.flatten(0, 1), threading.Event(), threading.Event()
    first_waits = wb.Hook("pre_block", lambda *_: first_is_in.set() or second_is_in.wait(60) and None, 0)  # noqa: RUF021
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(wb.capture, model.train(), ids, "logits", hooks=first_waits)
        first_is_in.wait(60)
        second_waits = wb.Hook("pre_block", lambda *_: second_is_in.set() or first.exception(60), 0)
        close(wb.capture(model, ids, "logits", hooks=second_waits)["logits"], expected)
    assert all(module.training for module in model.modules())


def test_a_seed_gives_torchs_own_numbers_whatever_other_threads_draw(llama):
    def noise(x, _):
        with ThreadPoolExecutor(1) as pool:
            drawn.extend(pool.submit(torch.rand, len(others)).result().tolist())
        x = torch.dropout(x + torch.randn_like(x), 0.2, True) + torch.nn.Linear(64, 64)(x)
        return torch.nn.functional.dropout(x, 0.2)

    hook, options, others, drawn = wb.Hook("post_mlp", noise, 0), {"max_new_tokens": 6}, [], []
    torch.manual_seed(stream_of(3, np.array(ROWS[0])))
    expected = llama.generate(torch.tensor(ROWS[:1]), pctx=wb.PrecomputeContext(hooks=hook), **options)[:, 4:].tolist()
    others.append(1)
    torch.manual_seed(4)
    assert wb.generate(llama, ROWS[0], hook, seed=3, **options).token_ids == expected
    torch.manual_seed(4)
    assert drawn == [torch.rand(1).item() for _ in range(6)]
