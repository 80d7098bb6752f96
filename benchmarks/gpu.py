"""All that needs a GPU, in under ten minutes and with no download: `python benchmarks/gpu.py [PART ...]`.

It is sized for an 80 GB GPU, 16 cores, 128 GiB of RAM and 10 GB of the temporary folder. Each part has a process and a
time limit of its own, so one that fails, hangs or is killed is reported, and the others go on.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from harness import HERE, print_table

sys.path.append(str(HERE.parent))  # the workflows are those of the tests

from on_gpu import offloading, resident, workflows
from on_gpu.bench import Bench

Part = tuple[Callable[[Bench, Path], None], float]  # its function, which gets an empty folder, and its most seconds

PARTS: dict[str, Part] = {
    "workflows": (workflows.against_the_cpu, 80),
    "capture": (resident.capture, 65),
    "patching": (resident.patching, 80),
    "decoding": (resident.decoding, 75),
    "offloading": (offloading.largest, 165),
    "fewer-bytes": (offloading.fewer_bytes, 110),
}


def run(parts: Mapping[str, Part], bench: Bench, start_method: str = "spawn") -> bool:
    """Whether all parts passed. CUDA does not survive the faster `start_method` "fork"."""
    rows = []
    for name, (function, limit) in parts.items():
        started = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            process = multiprocessing.get_context(start_method).Process(
                target=function, args=(bench, Path(folder)), name=name
            )
            process.start()
            try:
                process.join(limit)
                code = process.exitcode
            finally:
                process.kill()
                process.join()
        rows.append([name, _outcome(code, limit), f"{time.perf_counter() - started:.0f}"])
    print_table("Parts", ["", "outcome", "seconds"], rows)
    return all(outcome == "passed" for _, outcome, _ in rows)


def _outcome(code: int | None, limit: float) -> str:
    if code is None:
        return f"stopped at its limit of {limit} s"
    if code < 0:
        return f"killed by signal {-code}"
    return "failed, with its error above" if code else "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all of {', '.join(PARTS)}")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"There is no part {unknown[0]!r}. Choose from {', '.join(PARTS)}.")
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA GPU here.")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # for the parts, whose tables a bar would cut
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    sys.exit(not run({name: PARTS[name] for name in names}, Bench()))


if __name__ == "__main__":
    main()
