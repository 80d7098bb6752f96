"""The workbench, and the plain transformers and bare matrix products that it is held against."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import workbench as wb
from workbench.anatomy import anatomy_of
from workbench.engine.kernels import linear

from .literal_edges import literal_edges


class Contender:
    def __init__(self, name: str) -> None:
        self.model = wb.load(name)
        # The same weights, in a model that the workbench has never touched.
        self.plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.plain.load_state_dict(self.model.state_dict(), assign=True)

    def facts(self, texts: list[str]) -> tuple[list[list[int]], int, int]:
        """The texts' tokens, the number of layers, and the stream's width."""
        return (
            self.model.tokenizer(texts)["input_ids"],
            self.model.config.num_hidden_layers,
            self.model.config.hidden_size,
        )

    def capture(self, texts: list[str], layer: int, path: str) -> Callable[[], np.ndarray]:
        acts = wb.capture(self.model, texts, "post_mlp", layers=layer, to=path, overwrite=True, progress=False)
        return lambda: acts["post_mlp"].values[0]

    def edges(self, **task: np.ndarray) -> np.ndarray:
        return self._on_pairs(wb.edge_attribution, task).values

    def literal_edges(self, **task: np.ndarray) -> np.ndarray:
        """In batches of 16 pairs. The weights of `plain` are frozen from here on."""
        starts, model = range(0, len(task["clean"]), 16), self.plain.requires_grad_(False)
        batches = [{name: values[start : start + 16] for name, values in task.items()} for start in starts]
        return np.mean([literal_edges(model, **batch).numpy() for batch in batches], 0)

    def curve(self, sizes: list[int], **task: np.ndarray) -> tuple[np.ndarray, list[list[tuple[str, str]]]]:
        """The faithfulness at these sizes, and each circuit's edges. Only the curve is timed."""
        started = time.perf_counter()
        edges = self._on_pairs(wb.edge_attribution, task)
        circuits = [wb.top_edges(edges, size) for size in sizes]
        names = [list(zip(each.sender.values, each.receiver.values, strict=True)) for each in circuits]
        self.untimed = time.perf_counter() - started
        return self._on_pairs(wb.faithfulness, task, edges=edges, sizes=sizes).values, names

    def _on_pairs(self, call: Callable[..., Any], task: dict[str, np.ndarray], **options: Any) -> Any:
        metric = wb.logit_diff(task["right"].tolist(), task["wrong"].tolist())
        return call(self.model, task["clean"], task["corrupt"], metric=metric, progress=False, **options)

    @torch.no_grad()
    def products(self, tokens: int, layer: int, kernel: str) -> None:
        """Only the blocks' weight products, for this many tokens."""
        blocks = map(self.model.get_submodule, anatomy_of(self.model).blocks[: layer + 1])
        modules = [module for block in blocks for module in block.modules() if hasattr(module, "weight")]
        weights = [m.weight if isinstance(m, torch.nn.Linear) else m.weight.T for m in modules if m.weight.ndim == 2]
        inputs = {size: torch.ones(1024, size) for size in {weight.shape[1] for weight in weights}}
        product = linear if kernel == "fastest" else torch.nn.functional.linear
        for start in range(0, tokens, 1024):
            for weight in weights:
                product(inputs[weight.shape[1]][: tokens - start], weight)

    @torch.no_grad()
    def forward(self, ids: list[int], is_plain: bool) -> np.ndarray:
        return (self.plain if is_plain else self.model)(torch.tensor([ids])).logits[0, -1].numpy()

    def unhooked(self, prompt: str, new_tokens: int) -> None:
        inputs = self.model.tokenizer(prompt, return_tensors="pt")
        self.plain.generate(**inputs, max_new_tokens=new_tokens, eos_token_id=None, pad_token_id=0)

    def steered(self, prompt: str, layer: int, vector: np.ndarray, new_tokens: int) -> list[int]:
        hook = wb.steer("post_mlp", vector, layer)
        return wb.generate(self.model, prompt, [hook], max_new_tokens=new_tokens, eos_token_id=None).token_ids[0]

    def strengths(
        self, prompt: str, layer: int, vector: np.ndarray, strengths: range, at_once: bool
    ) -> list[list[int]]:
        if not at_once:
            return [self.steered(prompt, layer, strength * vector, 32) for strength in strengths]
        sweep = wb.steering_sweep(
            self.model, prompt, "post_mlp", vector, strengths, layer, max_new_tokens=32, eos_token_id=None
        )
        return sweep["token_id"].values[0].tolist()

    def patch(self, axis: str, layers: range, indices: range, **task: np.ndarray) -> np.ndarray:
        variable = "pre_block" if axis == "position" else "attn_weighted_values"
        options = {"metric": wb.logit_diff(task["right"], task["wrong"]), "layers": layers, f"{axis}s": indices}
        return wb.patch(
            self.model, task["clean"], task["corrupt"], variable, ["layer", axis], progress=False, **options
        ).values

    def composition(self, into: str) -> np.ndarray:
        return wb.composition(self.model, into, progress=False).values
