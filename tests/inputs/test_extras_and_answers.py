"""All that a tokenizer's output holds reaches the model, and answers and replies are read where they are."""

import functools

import datasets
import pandas as pd
import pytest
import torch
from transformers import AutoTokenizer, BatchEncoding, BertConfig, BertForMaskedLM

import workbench as wb
from tests.by_hand import close
from tests.tiny import random_ids, small_config, tiny_model

tokenizer_of = functools.cache(AutoTokenizer.from_pretrained)
LENGTHS = [7, 4, 7]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def encoded(seed=0):
    """Each sample's inputs, and all of them as one batch that is padded on the left."""
    rows = [
        {
            "input_ids": random_ids(1, length, seed + sample),
            "attention_mask": torch.ones(1, length, dtype=torch.long),
            "token_type_ids": (torch.arange(length)[None] > sample).long(),
            "position_ids": 2 * torch.arange(length)[None] + sample,
        }
        for sample, length in enumerate(LENGTHS)
    ]
    pad = lambda x: torch.nn.functional.pad(x, (7 - x.shape[1], 0))  # noqa: E731
    return rows, BatchEncoding({name: torch.cat([pad(row[name]) for row in rows]) for name in rows[0]})


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_segments_and_positions_reach_the_model_in_every_call(kind):
    model, (rows, batch), (others, corrupt) = tiny_model(kind), encoded(), encoded(5)
    logits = [model(**row).logits[0] for row in rows]
    lists = {name: values.tolist() for name, values in batch.items()}
    table = datasets.Dataset.from_dict(lists)
    for form in (batch, dict(batch), rows, pd.DataFrame(lists), table, table.to_pandas()):
        close(wb.capture(model, form, "logits")["logits"], torch.cat(logits))
    close(wb.capture(model, batch, "logits", max_length=3)["logits"], torch.cat([x[:3] for x in logits]))
    close(wb.score(model, batch, wb.logit(5)), [x[-1, 5] for x in logits])
    effect = wb.patch(model, batch, corrupt, "pre_block", "layer", metric=wb.logit(5))
    close(effect["corrupt"], [model(**row).logits[0, -1, 5] for row in others])
    close(effect[0], [x[-1, 5] for x in logits])


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_segments_and_positions_reach_generation(options):
    model, (rows, batch), options = tiny_model("gpt2"), encoded(), options | {"max_new_tokens": 4, "eos_token_id": None}
    alone = [model.generate(**row, **options)[0, -4:].tolist() for row in rows]
    out = wb.generate(model, batch, capture="logits", **options)
    assert out.token_ids == alone != wb.generate(model, [row["input_ids"] for row in rows], **options).token_ids
    close(out.activations["logits"].wb.select(sample=1, position=slice(4)), model(**rows[1]).logits[0])
    swept = wb.steering_sweep(model, batch, "post_mlp", torch.ones(64), [0.0], **options)
    assert swept["token_id"].values[:, 0].tolist() == alone


def test_a_pair_that_differs_only_in_its_segments_is_patched_at_every_position():
    model, ids = tiny_model("gpt2"), random_ids(1, 5)
    clean, corrupt = ({"input_ids": ids, "token_type_ids": torch.full_like(ids, kind)} for kind in (1, 0))
    effect = wb.patch(model, clean, corrupt, "pre_block", metric=wb.logit(5), layers=0)
    assert (effect != effect["corrupt"]).all()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"token_type_ids": torch.ones(1, 3, dtype=torch.long)}, r"shape \(3,\) for a sample of 5"),
        ({"bbox": torch.ones(1, 5, 4)}, "'bbox', which this model cannot take"),
        ({"decoder_input_ids": torch.ones(1, 5)}, "only the encoder's tokens"),
        ({"attention_mask": torch.ones(1, 1, 5, 5)}, "one 0 or 1 for each token"),
        ({"attention_mask": torch.full((1, 5), 0.5)}, "one 0 or 1 for each token"),
    ],
)
def test_what_cannot_reach_the_model_is_refused(llama, extra, message):
    with pytest.raises(ValueError, match=message):
        wb.capture(llama, BatchEncoding({"input_ids": random_ids(1, 5)} | extra), "logits")


def test_a_tokenizers_notes_and_empty_segments_are_no_inputs(llama):
    ids = random_ids(2, 5)
    batch = BatchEncoding({"input_ids": ids, "token_type_ids": 0 * ids, "special_tokens_mask": 0 * ids, "labels": ids})
    assert wb.generate(llama, batch).token_ids == wb.generate(llama, ids).token_ids
    batch["y"] = ["a", "b"]
    assert wb.capture(llama, batch, "logits", tokens="last", labels="y")["y"].values.tolist() == ["a", "b"]


@functools.cache
def masked_model():
    tokenizer = tokenizer_of("google-bert/bert-base-uncased")
    config = small_config(BertConfig, is_decoder=False, vocab_size=len(tokenizer), initializer_range=0.2)
    return wb.load(BertForMaskedLM(config).eval(), tokenizer=tokenizer)


def test_a_sentence_pair_has_its_segments():
    model = masked_model()
    pair = model.tokenizer("The man went home.", "He was tired.", return_tensors="pt")
    expected = model(**pair, output_hidden_states=True).hidden_states[3][0]
    close(wb.capture(model, pair, "post_mlp", 2)["post_mlp"][0], expected)


def test_a_masked_model_answers_at_its_mask_token():
    model, texts = masked_model(), ["The capital of France is [MASK].", "[MASK] is the capital of Italy."]
    paris, rome = model.tokenizer.convert_tokens_to_ids(["paris", "rome"])
    ids = model.tokenizer(texts, return_tensors="pt").input_ids
    logits = model(ids).logits[ids == model.tokenizer.mask_token_id]
    expected, metric = logits[:, paris] - logits[:, rome], wb.logit_diff("paris", " rome")
    close(wb.score(model, texts, metric), expected)
    effect = wb.patch(model, texts, texts[::-1], "post_mlp", "layer", metric=metric)
    close(
        torch.tensor([effect["clean"].values.tolist(), effect["corrupt"].values.tolist()[::-1]]),
        [expected.tolist()] * 2,
    )
    for text, count in (("No mask here.", 0), ("[MASK] and [MASK]", 2)):
        with pytest.raises(ValueError, match=f"Sample 1 has {count} mask tokens"):
            wb.score(model, [texts[0], text], metric)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("FacebookAI/xlm-roberta-base", {"ing": "ing", " ing": "▁ing", ".": ".", " Paris": "▁Paris", "5": "5"}),
        ("google-t5/t5-small", {"ing": "ing", ".": ".", " house": "▁house", "s": "s", "</s>": "</s>"}),
        ("openai-community/gpt2", {"ing": "ing", ".": ".", " Paris": "ĠParis", "\n\n": "ĊĊ", "0": "0", " ": "Ġ"}),
        ("google-bert/bert-base-uncased", {"man": "man", " Paris": "paris", "##ing": "##ing", ".": "."}),
    ],
)
def test_an_answer_is_the_token_that_follows_a_text(name, tokens):
    tokenizer = tokenizer_of(name)
    model = wb.load(tiny_model("gpt2", vocab_size=len(tokenizer), n_layer=1), tokenizer=tokenizer)
    logits = model(torch.tensor([[7, 8]])).logits[0, -1]
    found = wb.score(model, [[7, 8]] * len(tokens), wb.logit(list(tokens)))
    close(found, logits[tokenizer.convert_tokens_to_ids(list(tokens.values()))])


def test_an_answer_that_the_tokenizer_does_not_know_is_refused():
    with pytest.raises(ValueError, match="not in the tokenizer's vocabulary"):
        wb.score(masked_model(), "a [MASK]", wb.logit("\N{ROBOT FACE}"))


@pytest.mark.parametrize("reply", ["Blue, mostly.", "0 colours", "a"])
def test_the_response_of_a_chat_is_the_assistants_last_turn(smollm, reply):
    earlier = [("user", "Hi"), ("assistant", "Hello"), ("user", "What colour is the sky?")]
    chat = [{"role": role, "content": text} for role, text in (*earlier, ("assistant", reply))]
    start = len(smollm.tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"])

    def edited(positions, call):
        acts = call(wb.ablate("post_tok_embeddings", positions=positions))["post_tok_embeddings"]
        return (acts == 0).all("hidden").wb.select(sample=0).values.tolist()

    calls = [
        lambda hook: wb.capture(smollm, [chat, chat[:1], chat[:2]], "post_tok_embeddings", hooks=hook),
        lambda hook: wb.generate(smollm, chat, hook, "post_tok_embeddings", max_new_tokens=1).activations,
    ]
    for call in calls:
        response, prompt = edited("response", call), edited("prompt", call)
        assert response == [position >= start - 1 for position in range(len(response))]
        assert prompt == [position < start for position in range(len(prompt))]
