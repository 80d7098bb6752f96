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
from workbench.runs.config import name_of, recorded

plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


def name(config):
    return name_of(recorded(config, []))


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


def test_credentials_reach_no_name_and_no_file():
    keys = ["hub_token", "api_key", "password", "HF_TOKEN", "wandbApiKey", "aws_secret_access_key", "token"]
    config = {key: f"s3cr3t_{index}" for index, key in enumerate(keys)} | {
        "data": {"auth": ["me", "s3cr3t"], "url": "https://me:s3cr3t@host/x?token=s3cr3t_99&split=train"},
        "note": "hf_" + "s3cr3t" * 6,
    }

    def fail():
        with wb.Run(config) as run:
            raise RuntimeError(f"refused {run.config['hub_token']}")

    with pytest.raises(RuntimeError, match="s3cr3t_0"):
        fail()
    for path in Path("runs").rglob("*"):
        assert "s3cr3t" not in str(path) + (path.read_text() if path.is_file() else "")
    assert wb.list_runs().loc[0, "data.url"].endswith("&split=train")
    assert name({"lr": 1, "hub_token": "x"}) == name({"lr": 1, "hub_token": None}) == name({"lr": 1})


def test_settings_that_sound_like_credentials_are_kept():
    config = {"target_token": " Mary", "eos_token": "<|endoftext|>", "max_new_tokens": 5, "pad_token_id": 0}
    config |= {"tokenizer": "gpt2", "num_key_value_heads": 2, "sort_key": "layer_norm", "author": "x", "token": "the"}
    assert recorded(config, []) == config


@pytest.mark.parametrize(
    "config",
    [
        {"fact_token": "subject_last", "token": "subject_first", "target_token": "internationalization"},
        {"bot_token": "<|bot|>", "use_auth": True, "pat": 5, "forward_pass": "first", "api_key_env": "MY_KEY"},
        {"dataset_key": "wikitext-103-raw-v1-validation", "probe": "sk-learn-logistic-regression"},
        {"model": "hf://gpt2@main", "command": "run --use-auth --lr 3 token=the", "argv": ["--token", "the"]},
    ],
)
def test_settings_made_of_words_are_kept(config):
    assert recorded(config, []) == config


def test_credentials_in_less_usual_places_are_hidden():
    config = dict.fromkeys(["PGPASSWORD", "api_key_prod", "token_hf", "db_pass"], "s3cr3t") | {
        "bot_token": "12345:s3cr3tAAbb",
        "argv": ["--api-key", "s3cr3t", "--hub_token=s3cr3t"],
        "env": ["API_KEY=s3cr3t", "host=a password=s3cr3t", "url=https://host?api_key=s3cr3t"],
        "url": "https://me:p@s3cr3t@host/x",
        "api_keys": ["in a list"],
    }
    secrets = []
    assert "s3cr3t" not in str(recorded(config, secrets))
    assert "in a list" in secrets


def test_functions_that_share_a_name_and_differ_are_refused():
    def scaled_by(factor):
        def scale(x):
            return factor * x

        return scale

    for function in (scaled_by(2), torch.nn.Linear(1, 1).forward):
        with pytest.raises(TypeError, match=r"config\['f'\]"):
            name({"f": function})
    assert name({"f": torch.nn.functional.gelu}) != name({"f": torch.nn.functional.relu})
