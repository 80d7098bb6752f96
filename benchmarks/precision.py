"""What it costs to compute in float32 on a 16-bit model: time, peak memory and error, beside the two other ways.

Each way runs in a process of its own. Name some of the models to run only those.
"""

import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

MODELS = {
    "SmolLM2-135M": ("HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16"),
    "Pythia-70m": ("EleutherAI/pythia-70m", "float16"),
}
WAYS = {"float32 weights": (True, "model"), "widened": (False, "float32"), "16 bits": (False, "model")}
STORY = "When John and Mary went to the shops, {} gave the bag to"


def measure(name: str, dtype: str, is_wide: bool, precision: str) -> tuple[dict[str, tuple[float, np.ndarray]], float]:
    """Each call's seconds and result, and the process's peak memory in MB."""
    import torch

    import workbench as wb

    model = wb.load(name, dtype=dtype, device="cpu")
    if is_wide:
        model.float()
    pair, over = (STORY.format("John"), STORY.format("Mary")), ["layer", "head"]
    options = {"metric": wb.logit_diff(" Mary", " John"), "precision": precision, "progress": False}
    ids = torch.randint(1000, 9000, (32, 16), generator=torch.Generator().manual_seed(0))
    calls = {
        "head sweep": lambda: wb.patch(model, *pair, "attn_weighted_values", over, **options),
        "attribution": lambda: wb.patch(model, *pair, "attn_weighted_values", over, method="attribution", **options),
        "score, 32 prompts": lambda: wb.score(model, ids, **options),
        "score, 1 prompt": lambda: wb.score(model, pair[0], **options),
    }
    found = {}
    for label, call in calls.items():
        result, seconds = call().values, []
        for _ in range(3):
            started = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - started)
        found[label] = statistics.median(seconds), result
    return found, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    for model in sys.argv[1:] or MODELS:
        exact = None
        for way, arguments in WAYS.items():
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                found, peak = process.submit(measure, *MODELS[model], *arguments).result()
            exact = exact or found
            print(f"{model}, {way}: peak {peak:.0f} MB")
            for label, (seconds, result) in found.items():
                print(f"  {label}: {seconds:.3f} s, largest error {abs(result - exact[label][1]).max():.1e}")


if __name__ == "__main__":
    main()
