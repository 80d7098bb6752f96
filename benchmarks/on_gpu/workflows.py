"""The tests' use of every public call, on the real GPUs and not on their stand-in."""

import traceback
from pathlib import Path

import torch
from harness import print_row, print_table

from tests.devices.accelerator.calls import CALLS, DRAWING, assert_same
from tests.devices.accelerator.placements import placed

from .bench import Bench


def against_the_cpu(bench: Bench, _: Path) -> None:
    """A GPU draws other random numbers than the CPU, so a call that samples is compared with a second run of itself."""
    placements = ["one device", "two devices"][: torch.get_device_module(bench.device).device_count()]
    names, failures = bench.workflows or list(CALLS), []
    print_table("Workflows, against the CPU", ["", "passed", "failed"])
    for placement in placements:
        failed = []
        for name in names:
            try:
                expected = CALLS[name](placed(placement if name in DRAWING else "cpu"))
                assert_same(CALLS[name](placed(placement)), expected)
            except Exception:
                print(f"\n{name}, on {placement}:\n{traceback.format_exc(-6)}", flush=True)
                failed.append(name)
        print_row([placement, str(len(names) - len(failed)), "; ".join(failed)])
        failures += failed
    assert not failures, f"{len(failures)} workflows failed"
