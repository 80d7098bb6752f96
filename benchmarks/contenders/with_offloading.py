from collections.abc import Callable

import numpy as np

import workbench as wb

from .on_disk import OnDisk


class Contender(OnDisk):
    """Without a budget, the resident model. With "no draft", all of the budget goes to the weights themselves."""

    def __init__(self, checkpoint: str, budget: str | None = None, draft: str = "draft") -> None:
        super().__init__(checkpoint)
        self.model = wb.load(self.folder, memory=budget, device="cpu", draft=draft == "draft", progress=False)

    def bytes_moved(self) -> int:
        return self.model.offloading.bytes_moved

    def count(self, texts: list[str]) -> tuple[int, int]:
        """Tokens, and layers."""
        return sum(map(len, self.tokenizer(texts)["input_ids"])), self.model.config.num_hidden_layers

    def decode(self, prompt: str, new_tokens: int, cold: bool, draft: bool | None = None) -> list[int]:
        options = self.decoding_options(new_tokens, cold)
        return wb.generate(self.model, prompt, draft=draft, progress=False, **options).token_ids[0]

    def capture(self, texts: list[str], layer: int, cold: bool) -> Callable[[], np.ndarray]:
        self.prepare(cold)
        acts = wb.capture(self.model, texts, "post_mlp", layers=layer, progress=False)
        return lambda: acts["post_mlp"].values[0]
