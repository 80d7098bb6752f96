"""A dictionary from a folder or the hub, at the place in the model that its files name."""

import glob
import math
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub.errors import HFValidationError

from ..variables.names import as_variable
from .formats import gemma_scope, saelens, saelens_history, sparsify
from .formats.stored import Folder, Stored
from .module_outputs import ModuleOutputFeatures
from .variable import Features

# A format is known by the name of its file of weights.
_READERS: dict[str, Callable[[Folder], Stored]] = {
    saelens.WEIGHTS: saelens.read,
    sparsify.WEIGHTS: sparsify.read,
    gemma_scope.FIRST_WEIGHTS: gemma_scope.read_first,
    gemma_scope.WEIGHTS: gemma_scope.read,
}


def load_features(
    folder_or_repo: str | os.PathLike[str],
    variable: str | None = None,
    layer: int | None = None,
    *,
    subfolder: str = "",
    revision: str | None = None,
    writes: str | None = None,
    centre: bool | None = None,
    input_scale: float | None = None,
    name: str | None = None,
) -> Features:
    """Load a sparse autoencoder or transcoder that SAELens, sparsify, Gemma Scope or `Features.save` wrote.

    None of those packages is needed, and no pickle is read. An option in the files that is not known here is refused.
    See docs/dictionaries.md.

    Parameters
    ----------
    folder_or_repo
        The folder of one dictionary, or a repository on the Hugging Face hub.
    variable, layer
        The place that the dictionary reads. By default it comes from the files.
    subfolder
        The dictionary's folder inside `folder_or_repo`. Only that is downloaded.
    revision
        A branch, tag or commit of the repository.
    writes
        The variable that a transcoder predicts. By default it comes from the files.
    centre
        Whether the dictionary was trained on TransformerLens's centred stream, so that each token's mean must be taken
        out first. By default it comes from the files.
    input_scale
        The factor by which activations were multiplied in training, if the weights do not include it. By default it
        comes from the files, and files that mention one without giving it are refused.
    name
        The name of the features as a variable.

    Returns
    -------
    Features
        Its weights are in float32, or float64 if they were stored so.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat sat on the mat", "post_mlp", layers=[0])
    >>> wb.train_features(acts, "post_mlp", width=16, k=2, steps=3).save("tiny")
    >>> sae = wb.load_features("tiny")
    >>> print(sae.source, sae.layer, sae.width)
    post_mlp 0 16
    """
    folder = _folder(folder_or_repo, subfolder, revision)
    stored = _read(folder)
    place, source = stored.place, variable or stored.place.variable
    if source is None:
        raise ValueError(f"{place.doubt} Pass variable= and layer= to say where {folder.label} reads.")
    if layer is None and as_variable(source).is_in_blocks and (layer := place.layer) is None:
        raise ValueError(f"The files in {folder.label} name no layer. Pass layer=.")
    if writes is None and stored.is_transcoder and (writes := place.writes) is None:
        raise ValueError(f"{folder.label} is a transcoder, and names no variable that it writes. Pass writes=.")
    if input_scale is None and (input_scale := stored.input_scale) is None:
        raise ValueError(
            f"{folder.label} was trained on activations times a constant that its files do not hold. Pass it as "
            f"input_scale=: it is {math.sqrt(len(stored.module.W_enc)):.4g} over the tokens' mean norm in {source}. "
            "Pass 1 if the weights include it, as they do after a finished training with SAELens 3.12.4 or later."
        )
    if not 0 < input_scale < math.inf:
        raise ValueError(f"input_scale is a number above 0, not {input_scale}.")
    if input_scale != 1:
        stored.module.scale_input(input_scale)
    if name is None and (source, layer) == (place.variable, place.layer):  # a name may tell the place
        name = stored.name
    is_own_place = (source, writes) == (place.variable, place.writes)
    kind = ModuleOutputFeatures if place.names_branch and is_own_place else Features
    return kind(stored.module, source, layer, writes, name, stored.centre if centre is None else centre)


def _read(folder: Folder) -> Stored:
    reader = next((reader for name, reader in _READERS.items() if (folder.path / name).exists()), None)
    if reader is None:
        below = sorted(
            file.parent.relative_to(folder.path).as_posix()
            for depth in (1, 2, 3)
            for name in _READERS
            for file in folder.path.glob("*/" * depth + name)
        )
        advice = (
            f"Choose a subfolder=, such as {below[0]!r}." if below else "Name one dictionary's folder with subfolder=."
        )
        raise FileNotFoundError(f"{folder.label} holds none of the files {', '.join(_READERS)}. {advice}")
    try:
        return reader(folder)
    except ValueError as error:
        raise ValueError(f"Cannot load the dictionary in {folder.label}. {error}") from None


def _folder(given: str | os.PathLike[str], subfolder: str, revision: str | None) -> Folder:
    path = Path(given).expanduser()
    if path.exists():
        if revision is not None:
            raise ValueError(f"revision= is for a repository on the hub, and {path} is on this machine.")
        path = Path(os.path.abspath((path.parent if path.is_file() else path) / subfolder))  # noqa: PTH100
        return Folder(path, path.as_posix())  # links stay as they are, because their names may tell the place
    if not isinstance(given, str) or path.is_absolute() or given.startswith(".") or len(path.parts) < 2:
        raise FileNotFoundError(f"There is no folder {given}, and a repository on the hub is named 'owner/name'.")
    repository, inside = "/".join(path.parts[:2]), PurePosixPath(*path.parts[2:], subfolder)
    wanted = [inside / name for name in (*_READERS, saelens.OPTIONS, saelens_history.SCALER, gemma_scope.OPTIONS)]
    patterns = [glob.escape(str(file)) for file in (*wanted, inside.parent / sparsify.OF_TRAINING)]
    try:
        root = huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=patterns)
    except (OSError, HFValidationError) as error:
        raise FileNotFoundError(f"There is no folder {given}, and the hub did not give it: {error}") from error
    return Folder(Path(root, inside), str(repository / inside))
