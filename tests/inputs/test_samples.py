import copy

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from tokenizers.processors import TemplateProcessing

import workbench as wb

TEXTS = ["One two", "Three<|endoftext|> four five"]
CHAT = [{"role": "user", "content": "Hello"}]


def fed(model, inputs, **options):
    acts = wb.capture(model, inputs, "post_tok_embeddings", **options)
    return [rows["token_id"].values.tolist() for _, rows in acts.groupby("sample")]


def test_all_forms_of_input_give_the_tokenizers_ids(gpt2):
    ids = gpt2.tokenizer(TEXTS)["input_ids"]
    table = datasets.Dataset.from_dict({"text": TEXTS, "other": ["a", "b"]})
    forms = [TEXTS, iter(TEXTS), np.array(TEXTS), pd.Series(TEXTS), pd.DataFrame({"text": TEXTS}), table, table["text"]]
    forms += [
        table.to_iterable_dataset(),
        ids,
        gpt2.tokenizer(TEXTS),
        [TEXTS[0], torch.tensor(ids[1])],
        [[t] for t in TEXTS],
    ]
    for form in forms:
        assert fed(gpt2, form) == ids
    assert fed(gpt2, TEXTS[1]) == fed(gpt2, ids[1]) == ids[1:]
    assert fed(gpt2, TEXTS, max_length=3) == [row[:3] for row in ids]
    assert fed(gpt2, table, column="other") == gpt2.tokenizer(["a", "b"])["input_ids"]
    assert wb.capture(gpt2, table, "pre_block", 0, labels=["other"], tokens="last")["other"].values.tolist() == [
        "a",
        "b",
    ]
    with pytest.raises(ValueError, match=r"no column 'txt', only \['text', 'other'\]"):
        fed(gpt2, table, column="txt")
    with pytest.raises(ValueError, match="Sample 1 is empty"):
        fed(gpt2, ["a", ""])
    with pytest.raises(ValueError, match="no chat template"):
        fed(gpt2, CHAT)


def test_a_tokenizer_without_a_pad_token_is_left_as_it_was(gpt2):
    out = wb.generate(gpt2, TEXTS, capture="post_mlp", layers=0, max_new_tokens=2)
    assert (gpt2.tokenizer.pad_token, gpt2.tokenizer.padding_side) == (None, "right")
    assert out.activations.wb.select(sample=1)["token_id"].values.tolist()[:-2] == gpt2.tokenizer(TEXTS[1])["input_ids"]


def test_a_chat_gets_one_bos(smollm, monkeypatch):
    tokenizer = copy.deepcopy(smollm.tokenizer)
    bos = tokenizer.bos_token, tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single=f"{bos[0]} $A", special_tokens=[bos])
    monkeypatch.setattr(smollm, "tokenizer", tokenizer)
    text = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    assert ids[0] == bos[1] != ids[1]
    assert fed(smollm, CHAT) == fed(smollm, text) == [ids]
    assert fed(smollm, [CHAT, "Hello"]) == [ids, tokenizer("Hello")["input_ids"]]


def test_token_text_shows_odd_bytes(gpt2, tmp_path):
    acts = wb.capture(gpt2, "a\0 😀\n<b>", "post_tok_embeddings", to=tmp_path / "acts")
    assert acts["token_text"].values.tolist() == ["a", "␀", " \\xf0\\x9f\\x98", "\\x80", "\n", "<", "b", ">"]


def test_a_file_of_prompts_goes_in_as_it_is(gpt2, tmp_path):
    rows = ["Text;topic;code;yes/no;score;answer", "One two;sea;007;TRUE;0,5; three", "NA four;;8;FALSE;; five"]
    (tmp_path / "p.csv").write_text("\n".join(rows))
    prompts, texts = wb.read_prompts(tmp_path / "p.csv"), ["One two", "NA four"]
    for to in (None, tmp_path / "acts"):
        acts = wb.capture(gpt2, prompts, "pre_block", 0, tokens="last", labels={"more": [3, 4]}, to=to)
        found = [acts[name].values.tolist() for name in ("topic", "code", "yes/no", "more")]
        assert found == [["sea", ""], ["007", "8"], [True, False], [3, 4]]
        np.testing.assert_array_equal(acts["score"], [0.5, np.nan])
    assert fed(gpt2, prompts) == gpt2.tokenizer(texts)["input_ids"]
    assert wb.capture(gpt2, prompts[prompts.code == "8"], "pre_block", 0)["code"].values.tolist() == ["8", "8"]
    assert wb.generate(gpt2, prompts, max_new_tokens=1).prompts == texts
    effects = [
        wb.patch(gpt2, clean, corrupt, "pre_block", layers=[11], metric=wb.log_prob(answers))
        for clean, corrupt, answers in (
            (prompts, prompts[::-1], prompts.answer),
            (texts, texts[::-1], [" three", " five"]),
        )
    ]
    np.testing.assert_array_equal(*effects)


def test_which_columns_of_a_table_become_labels(llama):
    table = pd.DataFrame({"input_ids": [[1, 2], [3]], "topic": ["a", None], "spans": [[0], [1]], "n": [1, 2]})

    def labels(table, **options):
        acts = wb.capture(llama, table, "pre_block", 0, tokens="last", **options)
        return {name: acts[name].values.tolist() for name in table if name in acts.coords}

    assert labels(table) == {"topic": ["a", ""], "n": [1, 2]}
    assert labels(table, labels="n") == {"n": [1, 2]}
    assert labels(table, labels=[]) == {}
    with pytest.raises(ValueError, match=r"'position' of its own.*another name"):
        labels(table.assign(position=1))
    with pytest.raises(ValueError, match=r"no column 'm', only \['input_ids', 'topic'"):
        labels(table, labels="m")


def test_chats_from_files_get_the_chat_template(smollm, tmp_path):
    table = pd.DataFrame({"messages": [CHAT], "n": [1]})
    table.to_parquet(tmp_path / "p.parquet")
    table.to_json(tmp_path / "p.jsonl", orient="records", lines=True)
    ids = smollm.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True)["input_ids"]
    for name in ("p.parquet", "p.jsonl"):
        assert fed(smollm, wb.read_prompts(tmp_path / name)) == [ids]


def test_a_generations_activations_have_the_tables_labels(llama):
    table = pd.DataFrame({"input_ids": [[1, 2], [3]], "topic": ["a", "b"]})
    options = {"capture": "pre_block", "max_new_tokens": 2, "do_sample": True, "num_return_sequences": 2}
    acts = wb.generate(llama, table, **options).activations
    assert acts["topic"].values.tolist() == ["ab"[prompt] for prompt in acts["prompt"].values]
    with pytest.raises(ValueError, match=r"rename\(columns=\{'generated'"):
        wb.generate(llama, table.assign(generated=1), **options)
