"""Run `accelerator/check_*.py` on the stand-in device, in a process of their own.

To run some by hand: `pytest -p tests.devices.stand_in tests/devices/accelerator/check_calls.py -k generate`.
"""

import subprocess
import sys
from pathlib import Path


def test_on_the_stand_in(pytestconfig):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "tests.devices.stand_in"]
    command += ["-p", "no:cacheprovider", "-o", "python_files=check_*.py", str(Path(__file__).with_name("accelerator"))]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-4000:]
