import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis import attribution_patching as circuits
from transformers import AutoTokenizer

from .peer import Peer, logit_diff


class Contender(Peer):
    def __init__(self, name: str) -> None:
        self.model = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def stream(self, ids: torch.Tensor, mask: torch.Tensor, layer: int) -> torch.Tensor:
        name = f"blocks.{layer}.hook_out"
        _, cache = self.model.run_with_cache(ids, attention_mask=mask, names_filter=name, stop_at_layer=layer + 1)
        return cache[name]

    def steered(self, prompt: str, layer: int, vector: np.ndarray, new_tokens: int) -> list[int]:
        ids, added = self.tokenizer(prompt, return_tensors="pt")["input_ids"], torch.tensor(vector)
        with self.model.hooks(fwd_hooks=[(f"blocks.{layer}.hook_out", lambda x, hook: x + added)]):
            output = self.model.generate(
                ids, max_new_tokens=new_tokens, do_sample=False, stop_at_eos=False, verbose=False
            )
        return output[0, ids.shape[1] :].tolist()

    @torch.no_grad()
    def patch(self, axis: str, layers: range, indices: range, **task: np.ndarray) -> np.ndarray:
        name, setter = ("resid_pre", patching.layer_pos_patch_setter)
        if axis == "head":
            name, setter = ("z", patching.layer_head_vector_patch_setter)
        _, cache = self.model.run_with_cache(torch.tensor(task["clean"]))
        cells = pd.DataFrame(itertools.product(layers, indices), columns=["layer", axis])
        scores = patching.generic_activation_patch(
            self.model,
            torch.tensor(task["corrupt"]),
            cache,
            lambda logits: logit_diff(logits, task)[0],
            setter,
            name,
            index_df=cells,
            reduce="none",
        )
        return scores.values.view(len(layers), len(indices), -1).numpy()

    def edges(self, **task: np.ndarray) -> Callable[[], np.ndarray]:
        """Of one pair. It has a score for each position, and their sums are read back in the workbench's order."""
        config = circuits.EdgeAttributionConfig(granularity="edge")
        scores = circuits.attribution_patch(self.model, *_one_pair(task), config).edge_scores

        def summed() -> np.ndarray:
            sums: Counter[Any] = Counter()
            for (sender, receiver), score in scores.items():
                sums[_order(receiver), _order(sender)] += score
            return np.array([sums[edge] for edge in sorted(sums)])

        return summed

    def faithfulness(self, edges: list[tuple[str, str]], **task: np.ndarray) -> float:
        """Of one circuit on one pair, which is all that it takes in a call."""
        positions = range(task["clean"].shape[1])
        circuit = [
            (_node(sender, at, "out"), _node(receiver, at, "in")) for sender, receiver in edges for at in positions
        ]
        return circuits.faithfulness(self.model, *_one_pair(task), circuit).recovered

    @torch.no_grad()
    def composition(self, into: str, at_once: bool) -> np.ndarray:
        if at_once:
            return self.model.all_composition_scores(into[0].upper()).scores.numpy()
        written = self.model.OV
        read = written if into == "value" else self.model.QK if into == "query" else self.model.QK.T
        # Each factorisation is done once, and not again for every pair of layers.
        left, right = written.collapse_l(), read.collapse_r()
        left, right = (x / x.norm(dim=[-2, -1], keepdim=True) for x in (left, right))
        scores = torch.zeros(*left.shape[:2], *right.shape[:2])
        for sender, layer in itertools.combinations(range(len(left)), 2):
            scores[sender, :, layer] = (left[sender, :, None] @ right[layer]).norm(dim=[-2, -1])
        return scores.numpy()


def _one_pair(task: dict[str, np.ndarray]) -> tuple[Any, ...]:
    return torch.tensor(task["clean"]), torch.tensor(task["corrupt"]), lambda logits: logit_diff(logits, task).sum()


def _order(node: Any) -> tuple[int, ...]:
    kinds = ["embed", "q_input", "k_input", "v_input", "attn_head_out", "mlp_in", "mlp_out", "logits"]
    return node.layer or 0, kinds.index(node.kind), node.head or 0


def _node(name: str, position: int, side: str, last_layer: int = 11) -> Any:
    """From the workbench's name of a sender or a receiver in GPT-2."""
    match name.replace(".", " ").split():
        case ["head", layer, head, kind]:
            return circuits.Node(f"{kind}_input", position, int(layer), int(head))
        case ["head", layer, head]:
            return circuits.Node("attn_head_out", position, int(layer), int(head))
        case ["mlp", layer]:
            return circuits.Node(f"mlp_{side}", position, int(layer))
    return circuits.Node(name, position, last_layer if name == "logits" else None)
