"""The workbench, capturing a dictionary's features into a store."""

from collections.abc import Callable

import numpy as np

import workbench as wb


class Contender:
    def __init__(self, name: str) -> None:
        self.model = wb.load(name)

    def load(self, folder: str) -> None:
        self.sae = wb.load_features(folder)

    def capture(self, texts: list[str], path: str) -> Callable[[], list[np.ndarray]]:
        acts = wb.capture(self.model, texts, self.sae, to=path, overwrite=True, progress=False)

        def read() -> list[np.ndarray]:
            matrix = acts[self.sae.name].wb.to_csr()
            return [x.reshape(matrix.shape[0], -1) for x in (matrix.indices, matrix.data)]

        return read
