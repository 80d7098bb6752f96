from collections.abc import Callable

import numpy as np

import workbench as wb

from .scalars import NAMES, scalars


class Contender:
    def __init__(self, root: str) -> None:
        self.root = root
        wb.Run({"first use": True}, root).close()

    def write(self, steps: int) -> Callable[[], tuple[int, int]]:
        """Closing is timed too, and so is the background thread, which shares the interpreter."""
        with wb.Run({}, self.root) as run:
            for step in range(steps):
                run.log(step, scalars(step))
        self.path = run.path
        return lambda: (len(files := list(run.path.rglob("*.*"))), sum(file.stat().st_size for file in files))

    def read(self) -> np.ndarray:
        history = wb.open_run(self.path).history()
        return np.stack([history[name].values for name in NAMES])
