"""Run by each of two ranks: every check, or those whose names match an argument."""

import importlib
import json
import re
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.devices.harness import (
    CHECKS,
    RANK,
)

# In this order: the checks of `joining` need a process that has seen no split model yet.
for module in ("joining", "whole_tensors", "refusals", "one_writer"):
    importlib.import_module(f"tests.devices.{module}")


def main():
    # Where torch is built for CPUs alone, no name also means gloo, but the backend is then called "undefined".
    dist.init_process_group("gloo" if torch.accelerator.current_accelerator() else None, timeout=timedelta(seconds=120))
    outcomes = {}
    for name in filter(re.compile("|".join(sys.argv[1:])).search, CHECKS):
        try:
            CHECKS[name]()
            outcomes[name] = "passed"
        except Exception, pytest.fail.Exception:
            outcomes[name] = traceback.format_exc()
        Path(f"rank{RANK}.json").write_text(json.dumps(outcomes))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
