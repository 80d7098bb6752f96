import subprocess
import sys

import pytest
import torch

import workbench as wb
from tests.tiny import tiny_model


def test_dtype_is_widened_on_a_cpu_and_never_narrowed(tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path / "half")
    tiny_model("llama").double().save_pretrained(tmp_path / "double")
    model = wb.load(tmp_path / "half")
    assert (model.dtype, model.training, model.tokenizer) == (torch.float32, False, None)
    assert wb.load(tmp_path / "half", dtype="bfloat16").dtype == torch.bfloat16
    assert wb.load(tmp_path / "double").dtype == torch.float64


def test_a_model_in_hand_keeps_its_mode_and_dtype(gpt2):
    model = tiny_model("llama").half().train()
    assert wb.load(model, tokenizer=gpt2.tokenizer) is model
    assert (model.dtype, model.training, model.tokenizer) == (torch.float16, True, gpt2.tokenizer)


def test_a_model_that_cannot_be_found(tmp_path):
    with pytest.raises(OSError, match=r"Cannot load the model 'nobody/nothing'.*hub name"):
        wb.load("nobody/nothing", local_files_only=True)
    with pytest.raises((OSError, ValueError), match=r"folder with a config\.json"):
        wb.load(tmp_path)


def test_browsing_a_store_imports_no_torch(llama, tmp_path):
    wb.capture(llama, [3, 4], "post_mlp", to=tmp_path / "acts")
    script = "import sys, workbench; workbench.open_store(sys.argv[1]).wb.pool(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, tmp_path / "acts"], text=True).split()
    assert not {"torch", "transformers", "ipywidgets"} & set(modules)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_hub_model_without_a_tokenizer_has_none(kind, tmp_path):
    repository, commit = tmp_path / "models--nobody--bare", "0" * 40
    tiny_model(kind).save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert wb.load("nobody/bare", cache_dir=tmp_path, local_files_only=True).tokenizer is None
