"""lm-evaluation-harness scores a served model as it scores the model itself: `python benchmarks/serve_lm_eval.py`.

`WORKBENCH_LM_EVAL` names the Python of an environment with `lm-eval[api,hf]`. There, this file runs a multiple-choice
task and a generation task twice: over HTTP, and on transformers' model, steered by a torch hook.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import print_row, print_table

MODEL, LAYER, STRENGTH = "openai-community/gpt2", 6, 1.0
PAIRS = """France:Paris Italy:Rome Spain:Madrid Japan:Tokyo Egypt:Cairo Peru:Lima Canada:Ottawa Turkey:Ankara
Norway:Oslo Kenya:Nairobi Australia:Canberra Brazil:Brasília Poland:Warsaw Cuba:Havana Iceland:Reykjavík
Vietnam:Hanoi"""
CAPITALS = dict(pair.split(":") for pair in PAIRS.split())
QUESTION = "Country: Germany\nCapital: Berlin\n\nCountry: Greece\nCapital: Athens\n\nCountry: {{country}}\nCapital:"


def direction() -> Any:
    import torch

    return torch.randn(768, generator=torch.Generator().manual_seed(0))


def tasks(folder: Path) -> list[dict[str, Any]]:
    cities = list(CAPITALS.values())
    rows = [
        {"country": country, "city": city, "choices": [cities[n - back] for back in range(4)]}
        for n, (country, city) in enumerate(CAPITALS.items())
    ]
    (folder / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(folder / "capitals.jsonl")}, "cache_dir": str(folder)}
    both = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "doc_to_text": QUESTION}
    choosing = {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0}
    writing = {"task": "write", "output_type": "generate_until", "doc_to_target": " {{city}}"}
    writing["generation_kwargs"] = {"until": ["\n"], "max_gen_toks": 12, "do_sample": False}
    return [
        both | choosing | {"metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]},
        both | writing | {"metric_list": [{"metric": "exact_match"}]},
    ]


def compare(url: str) -> None:
    """This part runs in the harness's environment."""
    import lm_eval
    import numpy as np
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    direct, token = HFLM(MODEL, device="cpu", dtype="float32", batch_size=8), os.environ["OPENAI_API_KEY"]
    print_table("Scores", ["model", "metric", "served", "direct"])
    for name in (MODEL, "steered"):
        if name == "steered":
            direct.model.transformer.h[LAYER].register_forward_hook(lambda _, __, x: x + STRENGTH * direction())
        # One run uses the server's tokenizer, and the other the harness's own.
        how = {"tokenizer_backend": "remote", "auth_token": token} if name == MODEL else {"tokenizer": MODEL}
        served = LocalCompletionsAPI(f"{url}/completions", model=name, batch_size=8, max_length=1024, **how)
        with tempfile.TemporaryDirectory() as folder:
            runs = [lm_eval.simple_evaluate(each, tasks=tasks(Path(folder))) for each in (served, direct)]
        for task, metric in (("choose", "acc"), ("choose", "acc_norm"), ("write", "exact_match")):
            ours, theirs = (run["results"][task][f"{metric},none"] for run in runs)
            print_row([name, metric, f"{ours:.4f}", f"{theirs:.4f}"])
            assert ours == theirs
        written, chosen = (
            [[row["resps"] for row in run["samples"][task]] for run in runs] for task in ("write", "choose")
        )
        assert written[0] == written[1], "The generated texts differ."
        gap = np.abs(np.array(chosen[0], float) - np.array(chosen[1], float)).max()
        print_row([name, "largest difference of a log-likelihood", f"{gap:.0e}", ""])
        assert gap < 1e-3


def main() -> None:
    import workbench as wb

    if not (python := os.environ.get("WORKBENCH_LM_EVAL")):
        sys.exit(__doc__)
    steer = wb.steer("post_mlp", direction(), layers=LAYER, strength=STRENGTH)
    with wb.serve(wb.load(MODEL), {"steered": [steer]}) as server:
        subprocess.run([python, __file__, server.url], env=os.environ | {"OPENAI_API_KEY": server.token}, check=True)


if __name__ == "__main__":
    compare(sys.argv[1]) if sys.argv[1:] else main()
