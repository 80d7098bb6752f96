"""Each shortcut of the engine, tried against the plain forward pass on the user's model before it is first taken."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from ..anatomy.caches import PlainCache
from ..anatomy.models import context_length, input_device, text_config
from ..anatomy.operations import items_of
from ..anatomy.parallel import from_all, is_split, split_matrix
from ..anatomy.rounding import agree, tolerance
from ..anatomy.running import is_out_of_memory, main_output, run_on
from ..anatomy.sites import Anatomy, AttentionFunction, NotFoundError
from ..anatomy.taps import Taps
from ..anatomy.trials import made_up_tokens, undisturbed
from ..hooks.wiring import Wiring, internal_wiring
from ..inputs.rows import Row
from ..variables.names import V
from ..variables.variable import Point
from .batches import packed_batch, plain_batch
from .forward import Logits, forward, skip_block, unembed
from .packing import Bank
from .padding import is_unmoved_by_padding

# Longer rows fill a batch by themselves.
MOST_PACKED = 4096


@dataclass
class Findings:
    faults: dict[str, str | None] = field(default_factory=dict)
    earliest: dict[int, np.ndarray] = field(default_factory=dict)
    plain: Tensor | None = None


_findings: WeakKeyDictionary[Anatomy, Findings] = WeakKeyDictionary()


class Shortcuts:
    """The method `_try_<name>` tries a shortcut out. `NAMES` are those that `describe` lists."""

    NAMES = ("packing", "late_start", "few_positions", "few_logits", "last_mlp", "faster_kernels", "left_padding")

    def __init__(self, model: nn.Module, anatomy: Anatomy) -> None:
        self.model, self.anatomy = model, anatomy
        self._found = _findings.setdefault(anatomy, Findings())

    def allows(self, name: str) -> bool:
        return self.fault(name) is None

    def fault(self, name: str, trial: Callable[[], bool] | None = None) -> str | None:
        """Why a shortcut is not taken on this model, or None if it is. One that lives elsewhere brings its `trial`."""
        if name not in self._found.faults:
            try:
                is_same = undisturbed(self.model, trial or getattr(self, f"_try_{name}"))
                self._found.faults[name] = None if is_same else "it changes the output"
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._found.faults[name] = str(error) if isinstance(error, NotFoundError) else f"it raised {error!r}"
            if is_split(self.model):  # rounding may differ from rank to rank, and the way they take must not
                self._found.faults[name] = next(filter(None, from_all(self._found.faults[name])), None)
        return self._found.faults[name]

    @property
    def earliest(self) -> dict[int, np.ndarray]:
        """For the layers with a window or chunks: the first position that each position sees."""
        return self._found.earliest

    @property
    def longest_packed(self) -> int:
        return min(MOST_PACKED, context_length(self.model) or MOST_PACKED, self.longest_in_company)

    @property
    def longest_in_company(self) -> int:
        """Past this many tokens, the model computes a token by how long its batch is."""
        config = text_config(self.model)
        # Llama 4 scales attention by a token's place in the batch rather than by its position.
        limits = [getattr(config, "floor_scale", sys.maxsize) - 1]
        # LongRoPE switches its frequencies by the longest row of the batch.
        rope = getattr(config, "rope_parameters", None) or {}
        for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
            if parameters.get("rope_type") == "longrope":
                limits.append(
                    parameters.get("original_max_position_embeddings") or config.original_max_position_embeddings
                )
        return min(limits)

    def _trial(self) -> tuple[np.ndarray, Tensor]:
        """Two rows that begin alike, and the plain model's output for them."""
        ids = made_up_tokens(self.model, 2, 9)
        ids[1, :4] = ids[0, :4]
        if self._found.plain is None:
            self._found.plain = main_output(run_on(self.model, ids)).cpu()
        return ids.cpu().numpy(), self._found.plain

    def _run_plain(self, wiring: Wiring | None = None, **options: Any) -> Any:
        rows = [Row(sample, ids) for sample, ids in enumerate(self._trial()[0])]
        batch = plain_batch(rows, input_device(self.model))
        return forward(self.model, self.anatomy, batch, wiring or Wiring(), **options)[0]

    def _read(self, point: Point) -> Tensor:
        seen: list[Tensor] = []
        keep = internal_wiring({point: self.anatomy.sites[point]}, lambda x, _: seen.append(x.clone()))
        self._run_plain(keep, until=[point])
        return seen[0]

    def _matches(self, output: Tensor, select: Callable[[Tensor], Tensor] = lambda x: x) -> bool:
        return agree(output, select(self._trial()[1]), tolerance(self.model))

    def _try_faster_kernels(self) -> bool:
        return self._matches(self._run_plain(faster_kernels=True))

    def _try_packing(self) -> bool:
        anatomy = self.anatomy
        _require(anatomy.causal and bool(anatomy.blocks), "tokens see later tokens, or the model has no blocks")
        _require(not _has_activated_adapter(self.model), "an activated adapter looks for its tokens in the whole row")
        _require(not anatomy.has_scans, "blocks mix tokens by other means than attention")
        for layer in range(len(anatomy.blocks)):
            site = anatomy.sites.get(Point(V.QUERY_STATES, layer))
            is_mlp = (
                Point(V.MLP_RESIDUAL, layer) in anatomy.sites and Point(V.ATTN_RESIDUAL, layer) not in anatomy.sites
            )
            _require(
                isinstance(site, AttentionFunction) or is_mlp, "a block mixes tokens outside the attention interface"
            )
        self._found.earliest = self._windows()
        ids, device = self._trial()[0], input_device(self.model)
        first = packed_batch([Row(0, ids[0, :3])], device, Bank(), self.earliest)
        assert first.packing is not None
        first.packing.keep = np.arange(2)
        forward(self.model, anatomy, first, Wiring())
        # One row on its own, one that goes on from the bank, and one that goes on from that.
        rows = [Row(0, ids[1, :6]), Row(1, ids[0], np.arange(2)), Row(2, ids[1], np.array([0, 1, 8, 9]))]
        output, _ = forward(
            self.model, anatomy, packed_batch(rows, device, first.packing.kept, self.earliest), Wiring()
        )
        return output is not None and self._matches(output[0], lambda x: torch.cat([x[1, :6], x[0, 2:], x[1, 4:]]))

    def _windows(self) -> dict[int, np.ndarray]:
        """Read them off the masks that the model builds for its longest row, with every block skipped."""
        length, masks = self.longest_packed, {}

        def watch(layer: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
            for given in (*args, *kwargs.values()):
                if isinstance(given, Tensor) and given.shape == (1, 1, length, length):
                    masks[layer] = given
            if layer == len(self.anatomy.blocks) - 1:
                raise _AllSeenError
            return skip_block(self.anatomy, layer, forward, *args, **kwargs)

        taps = Taps(self.model, {}, (1, length), lambda _, x: x)
        taps.wrappers = {path: partial(watch, layer) for layer, path in enumerate(self.anatomy.blocks)}
        with suppress(_AllSeenError), taps.installed():
            run_on(self.model, made_up_tokens(self.model, 1, length))
        distinct = {id(mask): mask for mask in masks.values()}
        earliest = {key: _earliest_visible(mask[0, 0]) for key, mask in distinct.items()}
        return {layer: earliest[id(mask)] for layer, mask in masks.items() if earliest[id(mask)].any()}

    def _try_late_start(self) -> bool:
        _require(self.anatomy.has(V.PRE_BLOCK), "the model has no residual stream")
        _require(not self.anatomy.shares_state, "its blocks hand on more than the stream")
        point = Point(V.PRE_BLOCK, self.anatomy.layers(V.PRE_BLOCK)[-1])
        stream = self._read(point)
        resumed = self._run_plain(
            internal_wiring({point: self.anatomy.sites[point]}, lambda *_: stream), start=point.layer
        )
        return self._matches(resumed) and self._unembeds(skip_blocks=True)

    def _try_lens(self) -> bool:
        _require(self.anatomy.has(V.POST_MLP) and self.anatomy.has(V.LOGITS), "it has no blocks or no logits")
        return self._unembeds(skip_blocks=False)

    def _unembeds(self, skip_blocks: bool) -> bool:
        stream = self._read(Point(V.POST_MLP, self.anatomy.layers(V.POST_MLP)[-1]))
        return self._matches(unembed(self.model, self.anatomy, stream[0], skip_blocks), lambda x: x[0])

    def _gives_few(self, vocabulary: Tensor | None = None, last_mlp: tuple[str, ...] = ()) -> bool:
        tokens, ids = torch.tensor([8, 17, 3], device="cpu"), slice(None) if vocabulary is None else vocabulary
        output = self._run_plain(logits=Logits(tokens, vocabulary, last_mlp))
        return self._matches(output, lambda x: x.flatten(0, 1)[tokens][:, ids])

    def _try_few_positions(self) -> bool:
        _require(self.anatomy.head is not None, "the unembedding is not a module of its own")
        return self._gives_few()

    def _try_few_logits(self) -> bool:
        head: Any = self.model.get_submodule(self.anatomy.head or "")
        _require(type(head) is nn.Linear and not head.weight.is_meta, "the unembedding is not a plain linear layer")
        _require(split_matrix(head) is None, "the unembedding is split over ranks")
        return self._gives_few(vocabulary=torch.arange(min(head.out_features, 64), device="cpu").flip(0)[::2])

    @property
    def last_mlp(self) -> tuple[str, ...]:
        """The last block's children that hold its MLP's matrices."""
        block = f"{self.anatomy.blocks[-1]}."
        paths = (path for path, part in self.anatomy.parts.items() if part == "MLP" and path.startswith(block))
        inner = {path.removeprefix(block).partition(".")[0] for path in paths}
        children = {block + name: self.model.get_submodule(block + name) for name in inner}
        holders = tuple(path for path, child in children.items() if any(w.ndim > 1 for w in child.parameters()))
        _require(bool(holders), "the last block has no MLP")
        return holders

    def _try_last_mlp(self) -> bool:
        _require(self.allows("few_positions"), "the logits cannot be had for a few positions")
        return self._gives_few(last_mlp=self.last_mlp)

    def _try_speculation(self) -> bool:
        """Several tokens in one step, on a cache that was taken back from others."""
        ids = torch.from_numpy(self._trial()[0]).to(input_device(self.model))
        output = run_on(self.model, ids[:1], use_cache=True)
        name, cache = next(((k, c) for k, item in items_of(output) if (c := PlainCache.of(item))), ("", None))
        _require(cache is not None, "the KV cache does not keep every position, so it cannot be taken back")
        assert cache is not None
        cache.cut(4)
        options: dict[str, Any] = {name: cache.cache, "use_cache": True, "attention_mask": torch.ones_like(ids[1:])}
        return self._matches(main_output(run_on(self.model, ids[1:, 4:], **options)), lambda x: x[1:, 4:])

    def _try_left_padding(self) -> bool:
        _require(hasattr(self.model, "generate"), "the model does not generate")
        ids = made_up_tokens(self.model, 2, 9).cpu().numpy()
        return is_unmoved_by_padding(self.model, [Row(0, ids[0, :5]), Row(1, ids[1])], 9, steps=3)


class _AllSeenError(Exception):
    pass


def _has_activated_adapter(model: nn.Module) -> bool:
    """PEFT's activated LoRA does nothing until it meets its invocation tokens, so made-up ones cannot show it."""
    configs = (config for module in model.modules() for config in vars(module).get("peft_config", {}).values())
    return any(getattr(config, "alora_invocation_tokens", None) for config in configs)


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise NotFoundError(reason)


def _earliest_visible(mask: Tensor) -> np.ndarray:
    visible = (mask if mask.dtype == torch.bool else mask == 0).cpu().numpy()
    earliest, positions = visible.argmax(1), np.arange(len(visible))
    is_band = np.array_equal(visible, (positions >= earliest[:, None]) & np.tri(len(visible), dtype=bool))
    _require(is_band, "its attention mask is neither causal nor a window")
    return earliest
