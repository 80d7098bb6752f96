"""One launch of two CPU ranks runs `checks.py`. Each test reads how one check went on each rank."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.devices.checks import CHECKS


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", "-m", "tests.devices.checks"]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    settings = {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    settings["PYTHONPATH"] = str(Path(__file__).parents[2])
    with subprocess.Popen(
        command, cwd=folder, env=os.environ | settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as ranks:
        try:
            output, _ = ranks.communicate(timeout=600)
        finally:
            ranks.send_signal(signal.SIGTERM)  # torchrun then stops its ranks
    return folder, output


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_ranks(launch, name):
    folder, output = launch
    for rank in range(2):
        file = folder / f"rank{rank}.json"
        outcomes = json.loads(file.read_text()) if file.exists() else {}
        assert outcomes.get(name) == "passed", f"rank {rank}: {outcomes.get(name, output[-4000:])}"
