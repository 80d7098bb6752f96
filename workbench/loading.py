"""Load a Hugging Face model, ready for hooks. What comes back is the model itself."""

import copy
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils import cached_file

from .anatomy.models import transformer_in
from .anatomy.parallel import is_split, keep_in_step
from .describing import describe
from .hooks.scope import accept_pctx
from .progress import Progress
from .room import free_memory_on, require_memory
from .weights.finding import explaining_missing_weights, is_at_hand
from .weights.offload import compute_device, place_weights
from .weights.predictor import ActiveNeurons
from .weights.skeleton import skeleton

# The keywords of `from_pretrained` that say where files come from, and so hold for the config and tokenizer too.
_SOURCE_OPTIONS = (
    "revision",
    "cache_dir",
    "token",
    "local_files_only",
    "subfolder",
    "trust_remote_code",
    "force_download",
)
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "tekken.json",
)


@torch.inference_mode(False)  # weights and transfer buffers made in that mode are of no use outside it
def load(
    model: str | os.PathLike[str] | nn.Module,
    *,
    tokenizer: Any = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    memory: int | str | None = None,
    draft: bool = True,
    neurons: ActiveNeurons | None = None,
    progress: Progress = True,
    **options: Any,
) -> Any:
    """Load a Hugging Face model with its tokenizer, ready for hooks.

    Parameters
    ----------
    model
        A name on the hub, a folder, or a model that is already loaded.
    tokenizer
        A tokenizer, or the name or folder of one. By default it is the model's own, or None if it was saved without.
    dtype
        The weights' dtype. By default it is the checkpoint's, widened to float32 on a CPU, where 16 bits are slow.
    device
        Where the model computes. By default it stays on the CPU; with `memory` it takes a GPU if there is one.
    memory
        A budget for the weights: bytes, a size such as "4GB", or "auto". The model is then offloaded as by `offload`,
        without ever being in memory whole.
    draft
        Whether an offloaded model may spend part of its budget on a low-bit copy, with which `generate` guesses ahead.
    neurons
        An `ActiveNeurons`, to read only those neurons that it expects to matter. This is approximate, and offloads.
    progress
        Whether to show a bar while weights are placed, or a function to call with the fraction that is done.
    **options
        Keywords of `from_pretrained`, such as `revision`, `token` or `device_map`. Under `torchrun`,
        `distributed_config=DistributedConfig(tp_size=2)` splits the model over ranks (docs/devices.md).

    Returns
    -------
    torch.nn.Module
        The model itself, which now has a `.tokenizer` and takes `pctx=` in its calls.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> model.tokenizer.tokenize("Good morning")
    ['Good', 'Ġmorning']
    """
    dtype = dtype or options.pop("torch_dtype", None)
    source = {"trust_remote_code": False} | {name: options.pop(name) for name in _SOURCE_OPTIONS if name in options}
    if memory is None and neurons is not None:
        memory = "auto"
    will_be_split = is_split(model) if isinstance(model, nn.Module) else _asks_for_ranks(options)
    if will_be_split and (memory is not None or device is not None):
        raise TypeError(
            "memory= and device= do not apply to a model that is split over ranks: each has its own device."
        )
    if memory is not None:
        if "device_map" in options:
            raise TypeError("memory= and device_map= are two ways to place weights. Pass one of them.")
        device = compute_device(device)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=source["trust_remote_code"])
    if isinstance(model, nn.Module):
        if options:
            raise TypeError(f"{', '.join(options)}: these apply only to a model that is loaded by name.")
        loaded: Any = model
        if dtype is not None:
            loaded.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        if tokenizer is None:
            tokenizer = getattr(model, "tokenizer", None)
    else:
        name = os.path.expanduser(model)  # noqa: PTH111 (a hub name is no path)
        loaded = _from_pretrained(name, dtype, device, source, options, unread=memory is not None)
        if tokenizer is None:
            tokenizer = _own_tokenizer(name, source)
        loaded.loaded_by = _loading_again(loaded, name, source, options)
    if memory is not None:
        place_weights(loaded, memory, compute_device(device), draft, neurons, progress)
    elif device is not None:
        loaded.to(device)
    if hasattr(root := transformer_in(loaded), "loaded_by"):
        budget = {} if memory is None else {"memory": memory, "draft": draft}
        given = {name: value for name, value in (("dtype", dtype), ("device", device)) if value is not None}
        root.loaded_by = partial(root.loaded_by, **budget, **given)
    loaded.tokenizer = tokenizer
    accept_pctx(loaded)
    if is_split(loaded):
        keep_in_step()
        describe(loaded)  # its checks need every rank. From here on, one may ask alone.
    return loaded


def offload(
    model: nn.Module,
    memory: int | str | None = None,
    *,
    device: torch.device | str | None = None,
    draft: bool = True,
    neurons: ActiveNeurons | None = None,
    progress: Progress = True,
) -> Any:
    """Cap the weights that a model holds on the compute device, and stream the rest as it runs.

    On a GPU the other weights wait in host memory. On a CPU they are read from the model's checkpoint, or from a
    temporary copy if they have been edited. See docs/offloading.md.

    Parameters
    ----------
    model
        A loaded model, which is changed in place. To load and offload in one step, use `load(name, memory=...)`.
    memory
        The budget, with transfer buffers: bytes, or a size such as "4GB". By default it is 70% of what is free.
    device
        The compute device, "cpu" or "cuda". By default it is a GPU if there is one.
    draft
        Whether part of the budget may go to a low-bit copy of the weights, with which `generate` guesses ahead.
    neurons
        An `ActiveNeurons`, to read only those neurons that it expects to matter. This is approximate.
    progress
        Whether to show a bar, or a function to call with the fraction that is done.

    Returns
    -------
    torch.nn.Module
        The same model. `model.offloading` shows which weights stay, and how many bytes have been moved.

    Examples
    --------
    >>> model = wb.offload(wb.load("EleutherAI/pythia-70m"), "200MB")
    >>> model.offloading.budget
    200000000
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"offload takes a loaded model. For a name or a folder, use wb.load({model!r}, memory=...).")
    return load(
        model,
        device=device,
        memory="auto" if memory is None else memory,
        draft=draft,
        neurons=neurons,
        progress=progress,
    )


class HookedOPTForCausalLM:
    """`load`, under the name that users of the `precompute` package know. It takes a model of any architecture.

    Examples
    --------
    >>> model = wb.HookedOPTForCausalLM.from_pretrained("EleutherAI/pythia-70m")
    """

    from_pretrained = staticmethod(load)


def _loading_again(model: Any, name: str, source: dict[str, Any], options: dict[str, Any]) -> partial[Any]:
    """The call with which another process gets the same model. It holds no token: that process has its own login."""
    where = {key: value for key, value in source.items() if key not in ("token", "force_download")}
    if Path(name).is_dir():
        return partial(load, str(Path(name).absolute()), progress=False, **where, **options)
    return partial(load, name, progress=False, **where | {"revision": model.revision}, **options)


def _where(source: dict[str, Any]) -> dict[str, Any]:
    """The keywords for finding a file."""
    return {key: value for key, value in source.items() if key != "trust_remote_code"}


def _asks_for_ranks(options: dict[str, Any]) -> bool:
    return any(options.get(name) is not None for name in ("distributed_config", "tp_plan", "tp_size"))


def _from_pretrained(
    name: str, dtype: Any, device: Any, source: dict[str, Any], options: dict[str, Any], unread: bool
) -> nn.Module:
    try:
        config = options.get("config") or AutoConfig.from_pretrained(name, **source)
    except (OSError, ValueError) as error:
        raise (OSError if isinstance(error, OSError) else ValueError)(
            f"Cannot load the model {name!r}. It must be a folder with a config.json, or a Hugging Face hub name "
            f"such as 'openai-community/gpt2'; for a gated or private model, pass token=.\nThe cause: {error}"
        ) from error
    placement = options.get("device_map", device) or "cpu"
    places = placement.values() if isinstance(placement, dict) else [placement]
    by_accelerate = isinstance(placement, str) and placement.startswith(("auto", "balanced", "sequential"))
    is_placed = by_accelerate or _asks_for_ranks(options)  # on an accelerator, if there is one
    on_cpu = not torch.accelerator.is_available() if is_placed else {str(place) for place in places} <= {"cpu", "disk"}
    if dtype is None:
        dtype = torch.float32 if on_cpu and config.dtype != torch.float64 else "auto"
    if unread:
        config, options = AutoConfig.from_pretrained(name, return_unused_kwargs=True, **source, **options)
        unused = {key: value for key, value in options.items() if key not in (*source, "name_or_path", "_from_auto")}
        kind, config = _class_for(config), unused.pop("config", config)
        model: Any = skeleton(kind, name, config, dtype, _where(source), source["trust_remote_code"], **unused)
    else:
        if not is_placed and "device_map" not in options:
            _require_room(name, config, dtype, torch.device(placement), source, options)
        with explaining_missing_weights(name, options.get("variant"), **_where(source)):
            model = _class_for(config).from_pretrained(name, dtype=dtype, **source, **options).eval()
    if not Path(name).is_dir():
        # The hub's cache keeps each commit's files in a folder named after it.
        where = {key: value for key, value in source.items() if key in ("revision", "cache_dir", "subfolder")}
        file = cached_file(name, "config.json", local_files_only=True, **where)
        model.revision = Path(str(file)).parents[len(Path(where.get("subfolder", "")).parts)].name
    return model


def _require_room(
    name: str, config: Any, dtype: Any, device: torch.device, source: dict[str, Any], options: dict[str, Any]
) -> None:
    """The size is that of a model without values, so nothing is downloaded for one that cannot be held."""
    is_quantised = getattr(config, "quantization_config", None) or {"quantization_config", "gguf_file"} & set(options)
    if is_quantised or not (device.type == "cpu" or (device.type == "cuda" and torch.cuda.is_available())):
        return
    kind = _class_for(config)
    # A model writes into its config, and keywords may change its sizes.
    config = copy.deepcopy(options.get("config")) or AutoConfig.from_pretrained(name, **source, **options)
    with torch.device("meta"):
        is_auto = not issubclass(kind, PreTrainedModel)
        empty = kind.from_config(config, trust_remote_code=source["trust_remote_code"]) if is_auto else kind(config)
    if dtype == "auto" or isinstance(dtype, dict):  # where it is not known, the narrowest
        dtype = (dtype == "auto" and config.dtype) or torch.bfloat16
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    narrower = ", or dtype='bfloat16'" * (dtype.itemsize > 2)
    require_memory(
        empty.num_parameters() * dtype.itemsize,
        f"{name}, in {str(dtype).removeprefix('torch.')} on {device},",
        f"Pass memory='auto' or a size, to stream the weights that do not fit{narrower}.",
        free_memory_on(device),
    )


def _class_for(config: Any) -> Any:
    """The class that the checkpoint was saved from, so that no weight is dropped or made up."""
    for name in config.architectures or ():
        kind = getattr(transformers, name, None)
        if isinstance(kind, type) and issubclass(kind, PreTrainedModel) and kind.config_class is type(config):
            return kind
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map")
    return AutoModelForCausalLM if is_causal else AutoModel


def _own_tokenizer(name: str, source: dict[str, Any]) -> Any:
    """None where only the model was saved. transformers then raises, or builds a tokenizer without a vocabulary."""
    if not any(is_at_hand(name, file, **_where(source)) for file in _TOKENIZER_FILES):
        return None
    return AutoTokenizer.from_pretrained(name, **source)
