import argparse
import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import GPT2Config

import workbench as wb
from workbench.runs.naming import Identity

plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


def name(config):
    return Identity.of(config).name


def test_a_name_is_readable_and_the_same_in_another_process():
    config = {"lr": 3e-4, "model": "openai-community/gpt2", "tags": {"b", "a", "c"}}
    assert re.fullmatch(r"gpt2-lr_0\.0003-[0-9a-f]{10}", name(config))
    code = f"import sys, workbench as wb; print(wb.Run({config}).name, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [name(config), "False"]


@given(st.dictionaries(st.text(), plain, max_size=6))
def test_any_config_gives_a_safe_name_in_any_key_order(config):
    assert re.fullmatch(r"[a-z0-9_][a-z0-9_.-]{1,60}", name(config))
    assert name(dict(reversed(config.items()))) == name(config)


def test_equal_configs_share_a_name_and_others_do_not():
    @dataclasses.dataclass
    class Settings:
        lr: float = 1.0
        sizes: tuple = (1, 2)

    equal = [Settings(), argparse.Namespace(lr=1, sizes=[1, 2]), {"sizes": np.array([1, 2]), "lr": np.float32(1)}]
    assert len(set(map(name, equal))) == 1
    values = [1, "1", True, None, [1], "A", "a", "a/b", "b", 1 + 1e-12, torch.float16, torch.optim.Adam, Path("c")]
    assert len({name({"x": value}) for value in values}) == len(values)
    assert name(GPT2Config(n_layer=2)).startswith("gpt2-")
    assert name(GPT2Config(n_layer=2)) == name(GPT2Config(n_layer=2)) != name(GPT2Config(n_layer=3))


@pytest.mark.parametrize("value", [object(), lambda: 0, torch.nn.ReLU()])
def test_a_value_without_a_stable_text_is_refused_by_its_key(value):
    with pytest.raises(TypeError, match=r"config\['a'\]\['b'\]"):
        wb.Run({"a": {"b": value}})
    assert not Path("runs").exists()


ORDINARY = {  # each under the name that the first release gave it
    "run-44136fa355": {},
    "llama_3_1_8b_instruct-lr_0.0003-seed_0-4e8c477f42": {
        "model": "meta-llama/Llama-3.1-8B-Instruct",
        "lr": 0.0003,
        "seed": 0,
    },
    "pythia_70m_deduped-step143000-fc1cddb24b": {
        "model": "EleutherAI/pythia-70m-deduped",
        "revision": "step143000",
        "layers": [0, 1],
    },
    "sft-steps_1e07-lr_1e-05-e07d187018": {
        "name": "sft",
        "optimizer": {"lr": 1e-05, "betas": [0.9, 0.95]},
        "steps": 10000000,
    },
    "train_00000_of_00064_jso-66765397d5": {
        "data": "/data/corpora/the_pile/2024-01-15/train-00000-of-00064.jsonl",
        "bf16": True,
    },
    "mary-when_mary_and_john_went-bf911a82bd": {
        "prompt": "When Mary and John went to the store, John gave a drink to",
        "answer": " Mary",
    },
    "gpt2lmheadmodel-blocks_0_attn_hook_z-q_proj-2d71c5f490": {
        "hook": "blocks.0.attn.hook_z",
        "architecture": "GPT2LMHeadModel",
        "key": "q_proj",
    },
    "subject_last-max_new_tokens_5-pad_token_id_0-ccf5e9ddee": {
        "secret_word": "gold",
        "fact_token": "subject_last",
        "pad_token_id": 0,
        "max_new_tokens": 5,
    },
    "lr_1-b69ee6526c": {"lr": 1, "hub_token": "<HUB_TOKEN>", "use_auth_token": None, "auth": None, "token": None},
}


NOT_PLAIN = {
    "0123abcd0123abcd0123abcd-aac608096e": {"revision": "0123abcd" * 5},
    "train_txt_split_train-9dbe0f05d5": {"data": "https://example.org/datasets/wikitext-103/train.txt?split=train"},
    "endoftext-pad-q_question_a-aead010405": {
        "template": "Q: {question}\nA:",
        "eos_token": "<|endoftext|>",
        "pad_token": "[PAD]",
    },
    "top_k_5-ad9c7c00f4": {"argv": ["train.py", "--lr", "3e-4", "--token", "the"], "overrides": '{"top_k": 5}'},
    "gpt2_main-2024_01_15_12_30_00-81b3399f24": {
        "model": "hf://gpt2@main",
        "run": "2024-01-15_12-30-00",
        "tags": ["secret", "gold", "moon"],
    },
}


@pytest.mark.parametrize("released", ORDINARY)
def test_ordinary_configs_keep_their_names(released):
    assert name(ORDINARY[released]) == released


@pytest.mark.parametrize("released", NOT_PLAIN)
def test_a_run_whose_name_shows_more_than_a_new_one_would_is_still_found(released):
    with wb.Run(config := NOT_PLAIN[released]) as first:
        first.log(0, loss=1.0)
    assert len(first.name) < len(released)
    first.path.parent.rename(f"runs/{released}")
    assert wb.Run(config, resume=True).history()["loss"].values.tolist() == [1]
    assert wb.sweep(print, config, {})["attempt"].tolist() == [0]


def test_functions_that_share_a_name_and_differ_are_refused():
    def scaled_by(factor):
        def scale(x):
            return factor * x

        return scale

    for function in (scaled_by(2), torch.nn.Linear(1, 1).forward):
        with pytest.raises(TypeError, match=r"config\['f'\]"):
            name({"f": function})
    assert name({"f": torch.nn.functional.gelu}) != name({"f": torch.nn.functional.relu})


def test_a_seed_is_named_in_full_and_its_rounded_folder_is_still_found(tmp_path):
    identity = Identity.of({"seed": 1234567, "tokens": 1_000_000})
    assert identity.home(tmp_path).name == "seed_1234567-tokens_1e06-e50b458603"
    (released := tmp_path / "seed_1.23457e06-tokens_1e06-e50b458603").mkdir()
    assert identity.home(tmp_path) == released
