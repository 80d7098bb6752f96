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

import numpy as np
import torch
import xarray as xr
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ...anatomy.internals import own_attributes, users_hooks
from ...anatomy.models import input_device, names_of_parts, transformer_in
from ...anatomy.overrides import own_method
from ...anatomy.rounding import agree, tolerance
from ...digests.users_code import is_users
from ...digests.values import ValueDigests
from ...hooks.wiring import Wiring
from ...inputs.samples import Sample
from ...ranks import is_follower
from ...store.manifest import Manifest
from ...store.sparse.captured import as_matrix
from ..metrics import AnyMetric, as_formula

_TIPPED_NEURONS = 0.1  # the relative change where another batch's rounding picks other active neurons
_TIPPED_FEATURES = 0.2  # the share of active features that may differ for the same reason
_NAMES_SHOWN = 5
# These say where a model came from and how it is run, or follow its last input. They decide no activation.
_INCIDENTAL = {
    *("name_or_path", "transformers_version", "architectures", "dtype", "distributed_config", "use_cache"),
    *("return_dict", "output_attentions", "output_hidden_states", "pad_token_id", "bos_token_id", "eos_token_id"),
    *("gradient_checkpointing", "max_seq_len_cached"),
}

_READING_ANY = ("getattr", "vars", "asdict", "astuple", "__dict__")  # code that names these may read any attribute

# By store: the values that its hooks changed themselves, such as a list that they add to, as they left them.
_left_by_hooks: dict[Path, dict[str, str | None]] = defaultdict(dict)


class State:
    """`digests` are those of the values as a capture begins, by name."""

    def __init__(self, model: nn.Module, wiring: Wiring, metric: AnyMetric | None) -> None:
        self._model, self._wiring, self._metric = model, wiring, metric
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
        left = dict(_left_by_hooks[path])
        are_checked = [self._has_same_values(sample, stored, compute) for sample in samples if stored is not None]
        self._note_changes(path)
        # What the hooks change themselves may be as they left it. In a new process that is not known, and the values
        # that were just computed must vouch for it.
        own = {name for name, digest in left.items() if self.digests.get(name) == digest}
        own |= _left_by_hooks[path].keys() - left.keys() if all(are_checked) else set()
        before = Manifest.read(path).origin.get("state", self.digests)  # format 1 has none
        changed = sorted(_differing(before, self.digests) - own)
        if changed and not is_follower():
            self._of_functions, _left_by_hooks[path] = self._state_of_functions(), left
            raise ValueError(
                f"Cannot resume {path}: since it was begun, these have changed: {', '.join(changed[:_NAMES_SHOWN])}"
                f"{', and others' * (len(changed) > _NAMES_SHOWN)}. Set them as they were, or pass overwrite=True."
            )

    def _has_same_values(self, sample: Sample, stored: Any, compute: Callable[[Sample], xr.Dataset]) -> bool:
        """False if they are random, so that nothing can be told. Other values raise an error."""
        dtype = getattr(torch, stored.attrs["storage_dtype"])
        tipped = _TIPPED_NEURONS * ("approximate" in stored.attrs)
        limit = max(5 * tolerance(self._model), 2 * torch.finfo(dtype).eps, tipped)

        def same(new: xr.Dataset, old: xr.Dataset) -> bool:
            old = old.isel({dim: slice(size) for dim, size in new.sizes.items()})
            return all((_agree_where_active if new[x].wb.is_sparse else _agree)(new[x], old[x], limit) for x in new)

        now = compute(sample)
        is_random = not same(now, compute(sample))
        if not is_random and not same(now, stored.wb.select(sample=sample.number)):
            raise ValueError(
                f"Cannot resume: sample {sample.number} now gives other values than the store holds, so the model, "
                "the hooks or the metric do something else than before. Use the same, or overwrite=True."
            )
        return not is_random

    def _note_changes(self, path: Path) -> None:
        now = self._state_of_functions()
        _left_by_hooks[path] |= {name: now.get(name) for name in _differing(self._of_functions, now)}

    def _state_of_functions(self) -> dict[str, str]:
        """All that is the user's code, and so may read anything and keep anything."""
        model = self._model
        links = dict.fromkeys(link for chain in self._wiring.chains.values() for link in chain)
        reached: dict[str, Any] = {}
        for number, (hook, pctx) in enumerate(links):
            if hook.is_users:
                context = {key: value for key, value in tuple(pctx.context.items()) if key != "layer"}
                reached |= {f"hook {number}": hook.fn, f"hook {number}: ctx.context": context}
        reached |= {f"torch hook {number}": table[key] for number, (table, key) in enumerate(users_hooks(model))}
        for number, fn in enumerate(() if self._metric is None else as_formula(self._metric).users_functions):
            reached[f"the metric's function {number + 1}" if number else "the metric"] = fn
        for path, module in model.named_modules():
            if is_users(type(module)):
                reached |= {f"the class of {path or 'the model'}": type(module)}
                reached |= {f"{path}.{name}": value for name, value in own_attributes(module).items()}
            if (method := own_method(module, "forward")) and is_users(getattr(method, "func", method)):
                reached[f"{path}.forward"] = method
        # Only the attributes count that the code names. Those may hold more code, which names others.
        names: set[str] = set()
        while True:
            values = ValueDigests(names_of_parts(model), names if names.isdisjoint(_READING_ANY) else None)
            for path, module in model.named_modules() if names else ():
                reached |= {f"model.{path}.{name}": x for name, x in own_attributes(module).items() if name in names}
            found = {key: digest for name, x in reached.items() for key, digest in values.by_name(name, x).items()}
            if values.names <= names:
                return found
            names = names | values.names


def _agree(new: Any, old: Any, limit: float) -> bool:
    first, second = (torch.tensor(np.asarray(x), device="cpu").nan_to_num(0, 0, 0).flatten() for x in (new, old))
    return agree(first, second, limit)


def _agree_where_active(new: xr.DataArray, old: xr.DataArray, limit: float) -> bool:
    """Another batch's rounding may tip a few features over their threshold, or out of the largest."""
    first, second = (as_matrix(np.nan_to_num(x.data, posinf=0, neginf=0)) for x in (new, old))
    both = ((first != 0) * (second != 0)).nonzero()
    tipped = first.count_nonzero() + second.count_nonzero() - 2 * len(both[0])
    return tipped <= 2 + _TIPPED_FEATURES * len(both[0]) and (
        not len(both[0]) or _agree(first[both], second[both], limit)
    )


def _state_of_model(model: nn.Module) -> dict[str, str]:
    values, device = ValueDigests(names_of_parts(model)), input_device(model).type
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


def _differing(first: dict[str, str], second: dict[str, str]) -> set[str]:
    return {name for name in first.keys() | second.keys() if first.get(name) != second.get(name)}
