"""All secrets here are made up, and no URL is ever contacted."""

import argparse
import dataclasses
import json
import string
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import TrainingArguments

import workbench as wb
from workbench.runs.naming import Identity

RANDOM, OTHER, WEAK = "k4mw9rq2zt6yb1xn8vc3hd5j", "p7fs2gl9ua4ke6oi1wr8tm3x", "hunter2x9"


@dataclasses.dataclass
class Client:
    api_key: str


# In these places, any value is a credential, however short.
KEYS = "hub_token api_key password HF_TOKEN wandbApiKey aws_secret_access_key PGPASSWORD client_secret".split()  # noqa: SIM905
SURE = [
    *(lambda s, key=key: {key: s} for key in KEYS),
    lambda s: {"api_keys": [s]},
    lambda s: {"clients": (Client(s),)},
    lambda s: {"args": argparse.Namespace(access_token=s)},
    lambda s: {"db": f"postgres://me:{s}@host.example/x"},
    lambda s: {"headers": {"Authorization": f"Basic {s}"}},
    lambda s: {"headers": [("Authorization", f"Basic {s}")]},
    lambda s: {"extra": json.dumps({"api_key": s})},
    lambda s: {"extra": json.dumps({"inner": json.dumps({"password": s})})},
]
NAMED = [
    *(lambda s, key=key: {key: s} for key in ("token", "secret", "api_key_prod", "token_hf", "db_pass", "cookie")),
    lambda s: {"auth": ["me", s]},
    lambda s: {"bot_token": f"12345:{s}"},
    lambda s: {"env": [{"name": "WANDB_API_KEY", "value": s}]},
    lambda s: {"env": [["WANDB_API_KEY", s]]},
    lambda s: {"env": ["A=1", f"API_KEY={s}"]},
    lambda s: {"env": json.dumps([{"name": "HF_TOKEN", "value": s}])},
    lambda s: {"argv": ["train.py", "--api-key", s, "--lr", "1"]},
    lambda s: {"argv": [f"--hub_token={s}"]},
    lambda s: {"argv": ["curl", "-u", f"me:{s}"]},
    lambda s: {"command": f"train.py --password '{s} b' --lr 1"},
    lambda s: {"command": f"curl -H 'X-Api-Key: {s}' host.example"},
    lambda s: {"command": f"curl -H 'Cookie: a=b; session={s}'"},
    lambda s: {"command": "run --options " + json.dumps(json.dumps({"api_key": s}))},
    lambda s: {"repr": repr({"password": s})},
    lambda s: {"repr": repr(Client(s))},
    lambda s: {"repr": f"get(auth=('me', '{s}'))"},
    lambda s: {"yaml": f"user: me\npassword: {s}\n"},
    lambda s: {"dsn": f"Server=host;Uid=me;Pwd={s};"},
    lambda s: {"dsn": f"host=a password={s} port=1"},
    lambda s: {"dsn": f"me:{s}@tcp(host.example)/x"},
    lambda s: {"db": f"postgres://me:ab/{s}@host.example/x"},
    lambda s: {"db": f"postgres://me:a?b#c@{s}@host.example/x"},
    lambda s: {"db": f"redis://:{s}@host.example"},
    lambda s: {"repo": f"git+https://{s}@host.example/x.git"},
    lambda s: {"data": f"https://host.example/f?sig={s}"},
    lambda s: {"data": f"https://host.example/f?X-Amz-Signature={s}&split=train"},
    lambda s: {"data": f"https://host.example/f?{s}"},
    lambda s: {"data": f"https://host.example/f#{s}"},
    lambda s: {"notify": f"https://hooks.example/services/T0/B0/{s}"},
    lambda s: {"weights": {f"https://host.example/f?k={s}": 1, "https://host.example/f?k=b": 2}},
    *(lambda s, key=key: {key: s} for key in ("client_secret_prod", "redis_pass", "mongo_pw", "passcode", "login")),
    lambda s: {"http_login": ["me", s]},
    lambda s: {"wandb": {"key": s}},
    lambda s: {"tokens": {"hub": s}},
    lambda s: {"tokens": [s]},
    lambda s: {"data": Path(f"https://me:{s}@host.example/data")},
    lambda s: {"data": Path(f"https://host.example/data?code={s}")},
    lambda s: {"data": f"host.example/v1?code={s}"},
    lambda s: {"data": f"https%3A%2F%2Fme%3A{s}%40host.example"},
    lambda s: {"proxy": f"me:{s}@host"},
    lambda s: {"db": f"jdbc:oracle:thin:me/{s}@host.example:1521:x"},
    lambda s: {"db": f"jdbc:sqlserver://host;user=me;pass={s}"},
    lambda s: {"header": f"Basic {s}"},
    lambda s: {"command": f"mysql -u root -p{s} db"},
    lambda s: {"settings": f"<password>{s}</password>"},
    lambda s: {"env": f"DB_PASSWORD=abc&{s}"},
    lambda s: {"yaml": f"password: correct horse {s}"},
    lambda s: {"argv": [f"--password=open sesame {s}"]},
    lambda s: {"pem": f"-----BEGIN PRIVATE KEY-----\n{s}\n-----END PRIVATE KEY-----"},
]
# In these, only its look gives it away.
UNNAMED = [
    lambda s: {"name": s},
    lambda s: {s: 1},
    lambda s: {"a": [[{"b": f"use {s} today"}]]},
    lambda s: {"note": f"hf_{s}"},
    lambda s: {"data": f"https://host.example/share/{s}/file.txt"},
    lambda s: {"data": f"https://{s}.host.example"},
]


def on_disk():
    return "".join(f"{path}{path.read_bytes() if path.is_file() else ''}" for path in Path("runs").rglob("*"))


@pytest.mark.parametrize("form", SURE + NAMED + UNNAMED)
def test_a_credential_reaches_no_name_and_no_file(form):
    for secret in [RANDOM] if form in UNNAMED else [RANDOM, WEAK]:
        config = form(secret)
        with pytest.raises(RuntimeError), wb.Run(config):
            raise RuntimeError(f"refused {secret} in {config}")
        assert secret[:8] not in on_disk(), config


@pytest.mark.parametrize("form", SURE)
def test_changing_what_is_surely_a_credential_keeps_the_name(form):
    assert Identity.of(form(RANDOM)).name == Identity.of(form(OTHER)).name
    assert Identity.of(form(RANDOM)).name.startswith("run-")


def test_training_arguments_have_one_name_whatever_their_token():
    with wb.Run(TrainingArguments("out", use_cpu=True, hub_token=WEAK)) as run:
        assert run.name == Identity.of(TrainingArguments("out", use_cpu=True)).name
    assert WEAK not in on_disk()


def test_an_object_that_holds_a_credential_needs_no_text():
    assert Identity.of({"auth": object(), "lr": 1}).name == Identity.of({"lr": 1}).name


def test_a_url_keeps_the_parts_that_say_where_the_data_is():
    stored = Identity.of({"url": f"https://me:{WEAK}@host.example:80/a/b.txt?k={WEAK}&split=train"}).stored
    assert stored == {"url": "https://<hidden>@host.example:80/a/b.txt?k=<hidden>&split=train"}


def test_an_error_loses_credentials_that_are_not_in_the_config():
    with pytest.raises(OSError, match="401"), wb.Run({"secret": 1}) as run:
        raise OSError(f"401 for https://host.example/x?code={WEAK} from ['run', '--api-key', '{WEAK}'], {RANDOM}")
    assert run.info["error"] == (
        "OSError: 401 for https://host.example/x?code=<hidden> from ['run', '--api-key', '<hidden>'], <hidden>"
    )


def test_a_sweeps_result_may_repeat_its_config():
    config = {"api_key": WEAK, "data": f"https://host.example/f?k={RANDOM}", "argv": ["--password", OTHER]}
    table = wb.sweep(lambda run: {**run.config, "note": f"used {WEAK}", "score": 1}, config, {"lr": [1]})
    assert table.loc[0, ["status", "note", "score"]].tolist() == ["finished", "used <hidden>", 1]
    assert not any(secret in on_disk() for secret in (WEAK, RANDOM, OTHER))


@pytest.mark.parametrize(
    "config",
    [
        {"target_token": " Mary", "eos_token": "<|endoftext|>", "max_new_tokens": 5, "pad_token_id": 0},
        {"tokenizer": "gpt2", "num_key_value_heads": 2, "sort_key": "layer_norm", "author": "x", "token": "the"},
        {"fact_token": "subject_last", "token": "subject_first", "target_token": "internationalization"},
        {"bot_token": "<|bot|>", "use_auth": True, "pat": 5, "forward_pass": "first", "api_key_env": "MY_KEY"},
        {"dataset_key": "wikitext-103-raw-v1-validation", "probe": "sk-learn-logistic-regression"},
        {"model": "hf://gpt2@main", "command": "run --use-auth --lr 3 token=the", "argv": ["--token", "the"]},
        {"layer_pat": "attn", "answer_token": "tok_12345", "secret_word": "gold", "data": "s3://bucket@v1/x"},
        {"revision": "0123abcd" * 5, "path": f"/cache/snapshots/{'0123abcd' * 5}/config.json"},
        {"class": "Qwen2VLForConditionalGeneration", "dna": "ACGT" * 20, "prompt": "The secret: gold. Key: value"},
        {"command": "run --max_tokens 100000000", "hf_dataset_key": "train", "mail": "me@host.example"},
    ],
)
def test_settings_that_look_like_credentials_are_stored(config):
    assert Identity.of(config).stored == config


DOUBTFUL_KEYS = "layer_pat access_pat answer_token pad_token key secret secret_key secret_word auth cookie session_key"
DOUBTFUL = [
    *(lambda s, key=key: {key: s} for key in DOUBTFUL_KEYS.split()),
    *UNNAMED[:3],
    *UNNAMED[4:],
    lambda s: {"data": f"s3://{s}@v1/x"},
    lambda s: {"data": f"https://host.example/f?id={s}"},
    lambda s: {"data": f"https://host.example:80/{s}@v1"},
    lambda s: {"db": f"postgres://{s}:pw@host.example"},
    lambda s: {"db": f"postgres://me:pw@host.example/{s}@v1"},
    lambda s: {"api_token": f"<{s}>"},
    lambda s: {"prompt": f"The secret: {s}"},
    lambda s: {"extra": json.dumps({"api_key": "x", "split": s})},
]
values = st.text(string.ascii_letters + string.digits, min_size=1, max_size=30) | st.sampled_from([RANDOM, OTHER])


@given(st.lists(values, min_size=2, max_size=2, unique=True))
def test_configs_that_differ_in_anything_but_a_sure_credential_are_different_runs(pair):
    for form in DOUBTFUL:
        assert len({Identity.of(form(value)).name for value in pair}) == 2, form(pair[0])


@pytest.mark.parametrize(
    ("key", "one", "other"),
    [
        ("frac_with_password", 0.1, 0.5),
        ("use_password", 0, 1),
        ("refresh_token", 3000, 5000),
        ("password", "swordfish", "banana"),
        ("lock_password", "|DEPLOY|", "|TRAIN|"),
        ("access_token", "read", "write"),
        ("hf_key", "meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.1-70B"),
        ("hub_key", "Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-1.5B"),
        ("token", RANDOM, OTHER),
        ("model", "sk-learn-LogisticRegression-v1", "sk-learn-LogisticRegression-v2"),
    ],
)
def test_settings_under_the_name_of_a_credential_are_different_runs(key, one, other):
    assert Identity.of({key: one}).name != Identity.of({key: other}).name


@given(values, st.sampled_from([*":@?=&", " -x", " long" * 16 + "/"]), values)
def test_an_address_an_assignment_or_a_long_text_gives_nothing_to_a_name(before, mark, after):
    assert Identity.of({"x": before + mark + after}).name.startswith("run-")


def test_a_resume_does_not_take_another_configs_run():
    for secret in ("gold", "moon"):
        with wb.Run({"secret": secret, "hf_key": "gpt2"}, resume=True) as run:
            assert not run.is_resumed
    assert wb.Run({"secret": "gold", "hf_key": "gpt2"}, resume=True).is_resumed
    assert not wb.Run({"secret": "gold", "hf_key": "pythia"}, resume=True).is_resumed
