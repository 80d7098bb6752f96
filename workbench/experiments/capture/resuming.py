"""What must be as it was for a capture to go on in its store, beyond the settings and the weights.

A store keeps a digest of each value that its activations may depend on: the model's config, the attributes of its
modules, and all that the hooks and the metric can reach. Two stored samples are also computed again, which may show
what no digest covers, such as a file that a hook reads.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import xarray as xr
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ...anatomy.internals import own_attributes, users_hooks
from ...anatomy.models import input_device, transformer_in
from ...anatomy.overrides import own_method
from ...anatomy.rounding import agree, tolerance
from ...digests.users_code import is_users
from ...digests.values import ValueDigests
from ...hooks.hook import Edit
from ...hooks.scope import active_wiring
from ...inputs.samples import Sample
from ...ranks import is_follower
from ...store.manifest import Manifest
from ..metrics import AnyMetric, NextTokenMetric

_TIPPED_NEURONS = 0.1  # the relative change where another batch's rounding picks other active neurons
_NAMES_SHOWN = 5
# These say where a model came from and how it is run, or follow its last input. They decide no activation.
_INCIDENTAL = {
    *("name_or_path", "transformers_version", "architectures", "dtype", "distributed_config", "use_cache"),
    *("return_dict", "output_attentions", "output_hidden_states", "pad_token_id", "bos_token_id", "eos_token_id"),
    *("gradient_checkpointing", "max_seq_len_cached"),
}

# By store: the values that its hooks were seen to change themselves, such as a list that they add to.
_changed_by_hooks: dict[Path, set[str]] = defaultdict(set)


class State:
    """`digests` are those of the values as a capture begins, by name."""

    def __init__(self, model: nn.Module, metric: AnyMetric | None) -> None:
        self._model, self._metric = model, metric
        self._of_model = _state_of_model(model)
        self._of_functions = self._state_of_functions()
        self.digests = self._of_model | self._of_functions

    @contextmanager
    def watching(self, path: Path) -> Iterator[None]:
        """For as long as the capture runs into the store at `path`."""
        try:
            yield
        finally:
            self._note_changes(path)

    def require_same(
        self, path: Path, stored: xr.Dataset | None, samples: Sequence[Sample], compute: Callable[[Sample], xr.Dataset]
    ) -> None:
        """Raise unless the store was begun in this state. It holds `samples`, if it holds any."""
        for sample in samples if stored is not None else ():
            self._require_same_values(sample, stored, compute)
            self._note_changes(path)
        before = Manifest.read(path).origin.get("state", self.digests)  # format 1 has none
        changed = sorted(_differing(before, self.digests) - _changed_by_hooks[path])
        if changed and not is_follower():
            raise ValueError(
                f"Cannot resume {path}: since it was begun, these have changed: {', '.join(changed[:_NAMES_SHOWN])}"
                f"{', and others' * (len(changed) > _NAMES_SHOWN)}. Set them as they were, or pass overwrite=True."
            )

    def _require_same_values(self, sample: Sample, stored: Any, compute: Callable[[Sample], xr.Dataset]) -> None:
        dtype = getattr(torch, stored.attrs["storage_dtype"])
        tipped = _TIPPED_NEURONS * ("approximate" in stored.attrs)
        limit = max(5 * tolerance(self._model), 2 * torch.finfo(dtype).eps, tipped)

        def same(new: xr.Dataset, old: xr.Dataset) -> bool:
            old = old.isel({dim: slice(size) for dim, size in new.sizes.items()})
            pairs = ([torch.tensor(x[name].values).nan_to_num(0, 0, 0).flatten() for x in (new, old)] for name in new)
            return all(agree(first, second, limit) for first, second in pairs)

        now = compute(sample)
        is_random = not same(now, compute(sample))
        if not is_random and not same(now, stored.wb.select(sample=sample.number)):
            raise ValueError(
                f"Cannot resume: sample {sample.number} now gives other values than the store holds, so the model, "
                "the hooks or the metric do something else than before. Use the same, or overwrite=True."
            )

    def _note_changes(self, path: Path) -> None:
        _changed_by_hooks[path] |= _differing(self._of_functions, self._state_of_functions())

    def _state_of_functions(self) -> dict[str, str]:
        """All that is the user's code, and so may read anything and keep anything."""
        model = self._model
        links = dict.fromkeys(link for chain in active_wiring(model).chains.values() for link in chain)
        reached: dict[str, Any] = {}
        for number, (hook, pctx) in enumerate(links):
            if not isinstance(hook, Edit):
                context = {key: value for key, value in tuple(pctx.context.items()) if key != "layer"}
                reached |= {f"hook {number}": hook.fn, f"hook {number}: ctx.context": context}
        reached |= {f"torch hook {number}": table[key] for number, (table, key) in enumerate(users_hooks(model))}
        if not isinstance(self._metric, NextTokenMetric | None):
            reached["the metric"] = getattr(self._metric, "fn", self._metric)
        for path, module in model.named_modules():
            if is_users(type(module)):
                reached |= {f"the class of {path or 'the model'}": type(module)}
                reached |= {f"{path}.{name}": value for name, value in own_attributes(module).items()}
            if (method := own_method(module, "forward")) and is_users(getattr(method, "func", method)):
                reached[f"{path}.forward"] = method
        values = ValueDigests(_parts_of(model))
        return {key: digest for name, value in reached.items() for key, digest in values.by_name(name, value).items()}


def _state_of_model(model: nn.Module) -> dict[str, str]:
    values, device = ValueDigests(_parts_of(model)), input_device(model).type
    attributes = {path: _plain_attributes(module) for path, module in model.named_modules()}
    return {
        "the model's config": values.of(_settings(getattr(transformer_in(model), "config", None))),
        "the model's modules or adapters": values.of(attributes),
        "autocast": values.of(torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)),
    }


def _settings(config: Any) -> Any:
    config = config.to_dict() if isinstance(config, PreTrainedConfig) else config
    if not isinstance(config, dict):
        return config
    names = sorted(name for name in map(str, config) if name not in _INCIDENTAL and not name.startswith("_"))
    return [(name, _settings(value)) for name in names if (value := config.get(name)) is not None]


def _plain_attributes(module: nn.Module) -> Any:
    """Such as a scale or a window, and of an adapter whether it is on. Others have private ones for their caches."""
    if isinstance(module, PreTrainedModel) or is_users(type(module)):
        return None
    is_adapter = type(module).__module__.startswith("peft.")
    attributes = own_attributes(module).items()
    kept = {name: x for name, x in attributes if _is_plain(x) and (is_adapter or not name.startswith("_"))}
    return type(module).__name__, sorted(item for item in kept.items() if item[0] not in _INCIDENTAL)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bool | int | float | str | None)


def _parts_of(model: nn.Module) -> dict[int, str]:
    """They are covered by the weights' digest and the model's state."""
    own = [(name, getattr(model, name, None)) for name in ("config", "tokenizer")]
    parts = (*own, *model.named_modules(), *model.named_parameters(), *model.named_buffers())
    return {id(part): f"model.{name}" for name, part in parts if part is not None}


def _differing(first: dict[str, str], second: dict[str, str]) -> set[str]:
    return {name for name in first.keys() | second.keys() if first.get(name) != second.get(name)}
