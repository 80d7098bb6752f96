"""Train a top-k autoencoder or transcoder on captured activations, a batch at a time."""

import itertools
import math
import operator
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ...digests.simple import digest
from ...features.dictionary import Dictionary
from ...features.variable import Features
from ...progress import Progress, reporting
from ...room import free_memory_on, require_memory
from ...store import open_store, shuffled_batches
from ...store.errors import unknown_name
from ...store.schema import row_dim
from ...transfers import to_device
from ...variables.names import as_variable
from ...weights.hashing import hash_of
from .training_folder import TrainingFolder
from .training_steps import TopKFit

_LEAST_STEPS = 300
_SAMPLE_ROWS = (4096, 65536)  # the fewest and the most rows from which the scale and the first directions are taken
_LOG_EVERY = 10


def train_features(
    acts: xr.Dataset | xr.DataArray | str | os.PathLike[str],
    variable: str,
    layer: int | None = None,
    *,
    width: int,
    k: int = 32,
    writes: str | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int = 1024,
    learning_rate: float | None = None,
    seed: int = 0,
    device: Any = "cpu",
    name: str | None = None,
    run: Any = None,
    to: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: Progress = True,
) -> Features:
    """Train a top-k sparse autoencoder, or a transcoder, on a capture. See docs/dictionaries.md.

    A store is read a batch at a time. Very long rows, such as a text's first token, count no more than others.
    Features that stop firing are started anew on rows that are badly reconstructed.

    Parameters
    ----------
    acts
        A store's path, an opened store, a capture in memory, or a selection from one.
    variable
        The variable to encode. Heads are put end to end.
    layer
        Its layer, if the capture holds several. A negative one counts from the last that it holds.
    width
        The number of features.
    k
        The number of features that are active on a token.
    writes
        For a transcoder, the variable of the same layer to predict, such as "mlp_residual" from "pre_mlp".
    steps, epochs
        How long to train, in batches or in passes over the rows. The default is one pass, but at least 300 steps.
    batch_size
        The number of rows in a step.
    learning_rate
        Adam's peak rate, for rows scaled to length 1. By default it is lower for longer training and wider rows.
    seed
        It decides the first weights and the order of the rows.
    device
        Where to train. The dictionary stays there.
    name
        The name of the features as a variable.
    run
        A `Run` that gets `variance_explained`, `learning_rate` and `revived`, each after the name of the folder below,
        as in `post_mlp_6/revived`. So one run can hold several trainings.
    to
        A folder for the dictionary, and meanwhile for a checkpoint every five minutes and at an interrupt. With a
        `run`, the default is `run.path / "dictionaries" / name`, or the variable and layer in place of the name.
    resume
        Go on from what that folder holds, if anything. The result is that of training without a break.
    progress
        Whether a bar appears after a second, or a function to call with the fraction that is done.

    Returns
    -------
    Features
        Its directions have length 1, so a feature's value is the length of what it adds.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat sat on the mat", "post_mlp", layers=[0])
    >>> sae = wb.train_features(acts, "post_mlp", layer=0, width=16, k=2, steps=20)
    >>> sae.encode(acts["post_mlp"].sel(layer=0)).shape
    torch.Size([6, 16])
    """
    rows = _Rows.of(acts, variable, writes, layer)
    if resume and to is None and run is None:
        raise ValueError("resume=True needs the folder that holds the checkpoint: pass to= or run=.")
    if run is not None and not hasattr(run, "log"):
        raise TypeError(f"run is a wb.Run to log to, not {run!r}.")
    plan = _Plan.of(rows, width, k, steps, epochs, batch_size, learning_rate, seed)

    def placed(module: Dictionary) -> Features:
        return Features(module, variable, rows.layer, writes, name)

    placed(Dictionary.random(1, 1))  # a wrong place or name is refused before the work
    device = torch.device(device)
    require_memory(
        4 * plan.width * sum(rows.widths) * 4,  # the weights, Adam's two moments, and a gradient or the result
        f"Training {width:,} features",
        "Choose a smaller width.",
        free_memory_on(device),
    )
    if to is None and run is not None:
        to = run.path / "dictionaries" / (name or "_".join(str(x) for x in (*rows.names, rows.layer) if x is not None))

    def log(step: int, **values: Any) -> None:
        if run is not None:
            run.log(step, {f"{Path(to or '').absolute().name}/{key}": value for key, value in values.items()})

    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        sample = next(rows.batches(min(max(width, _SAMPLE_ROWS[0]), _SAMPLE_ROWS[1], rows.count), plan.seed))
        source = {
            "variables": rows.names,
            "layer": rows.layer,
            "sample": digest(*(hash_of(x).encode() for x in sample)),
        }
        folder = TrainingFolder(to, source | asdict(plan), resume)
        if (finished := folder.finished()) is not None:
            return placed(finished.to(device))
        fit = TopKFit(*sample, plan.width, plan.k, plan.seed)
        del sample
        with folder.keeping(fit.to(device)) as keep:
            _train(fit, rows, plan, log, progress, keep)
        module = fit.dictionary()
    module.metadata = {"model_name": rows.acts.attrs.get("model")} | folder.metadata
    return folder.finish(placed(module))


def _train(
    fit: TopKFit, rows: _Rows, plan: _Plan, log: Callable[..., None], progress: Progress, keep: Callable[[], None]
) -> None:
    first, device = int(fit.steps), fit.steps.device
    with reporting(progress, "train_features", plan.steps) as advance:
        advance(first)
        for step, (x, y) in zip(
            range(first, plan.steps), rows.batches(plan.batch_size, plan.seed, first), strict=False
        ):
            moved = to_device(x, device)
            explained, revived = fit.step(moved, moved if y is x else to_device(y, device), *plan.at(step))
            if revived is not None:
                log(step, revived=revived)
            if step % _LOG_EVERY == 0 or step == plan.steps - 1:
                log(step, variance_explained=explained, learning_rate=plan.at(step)[0])
            keep()
            advance(1)


@dataclass(frozen=True)
class _Rows:
    """The inputs and targets in a capture. `names` has one variable, or a transcoder's two."""

    acts: xr.Dataset
    names: list[str]
    layer: int | None

    @classmethod
    def of(cls, acts: Any, variable: str, writes: str | None, layer: int | None) -> _Rows:
        if isinstance(acts, xr.DataArray):
            acts = acts.to_dataset(name=acts.name or variable).assign_attrs(acts.attrs)
        if not isinstance(acts, xr.Dataset | str | os.PathLike):
            raise TypeError(f"acts is what `capture` gave, or the path of a store, and not a {type(acts).__name__}.")
        acts = acts if isinstance(acts, xr.Dataset) else open_store(acts)
        names = list(dict.fromkeys(str(as_variable(name)) for name in (variable, writes or variable)))
        for name in names:
            if name not in acts.data_vars:
                raise unknown_name("variable", name, acts.data_vars)
        acts = acts[names]
        for name in names:  # heads go end to end, however the capture has been transposed
            acts[name] = acts[name].transpose(..., *as_variable(name).dims or (), missing_dims="ignore")
        if not as_variable(variable).is_in_blocks:
            return cls(acts, names, layer)
        held = acts["layer"].values.ravel().tolist() if "layer" in acts.coords else [layer]
        layer = held[0] if layer is None and len(held) == 1 else layer
        if isinstance(layer, int | np.integer) and -len(held) <= layer < 0:
            layer = held[layer]
        if layer not in held:
            raise ValueError(f"The capture has layers {held}. Pass one of them as layer=, not {layer!r}.")
        layer = None if layer is None else operator.index(layer)
        return cls(acts.sel(layer=layer) if "layer" in acts.dims else acts, names, layer)

    @property
    def count(self) -> int:
        return self.acts.sizes[row_dim(self.acts)]

    @property
    def widths(self) -> tuple[int, int]:
        return self.acts[self.names[0]].size // self.count, self.acts[self.names[-1]].size // self.count

    def batches(self, size: int, seed: int, first: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """Without end, from batch `first` on. Each pass has a seed of its own, so earlier passes need not be read."""
        first_epoch, skipped = divmod(first, self.count // size)
        epochs = (
            shuffled_batches(
                self.acts, self.names, batch_size=size, seed=seed << 32 | epoch, drop_last=True, device="cpu"
            )
            for epoch in itertools.count(first_epoch)
        )
        for batch in itertools.islice(itertools.chain.from_iterable(epochs), skipped, None):
            flat = [values.reshape(size, -1).float() for values in batch]
            for name, values in zip(self.names, flat, strict=True):
                if not values.sum().isfinite():
                    raise ValueError(f"{name} holds NaN or infinity in some rows. Select the others first.")
            yield flat[0], flat[-1]


@dataclass(frozen=True)
class _Plan:
    rows: int
    width: int
    k: int
    steps: int
    batch_size: int
    learning_rate: float
    seed: int

    @classmethod
    def of(
        cls,
        rows: _Rows,
        width: int,
        k: int,
        steps: int | None,
        epochs: float | None,
        batch_size: int,
        learning_rate: float | None,
        seed: int,
    ) -> _Plan:
        whole = {"width": width, "k": k, "batch_size": batch_size, "steps": 1 if steps is None else steps, "seed": seed}
        for key, value in whole.items():
            if isinstance(value, bool) or not hasattr(value, "__index__") or value < int(key != "seed"):
                raise ValueError(f"{key} must be a whole number of at least {int(key != 'seed')}, not {value!r}.")
        for key, amount in {"epochs": epochs, "learning_rate": learning_rate}.items():
            if amount is not None and not 0 < amount < math.inf:
                raise ValueError(f"{key} must be a number above 0, not {amount!r}.")
        if k > width:
            raise ValueError(f"k is {k}, but no more features can be active than the width, which is {width}.")
        if steps is not None and epochs is not None:
            raise ValueError("Say how long to train with steps= or with epochs=, not with both.")
        if rows.count < 2:
            raise ValueError(f"Training needs at least two rows, and the capture has {rows.count}.")
        batch_size = min(batch_size, rows.count)
        per_epoch = rows.count // batch_size
        steps = steps or (math.ceil(epochs * per_epoch) if epochs else max(per_epoch, _LEAST_STEPS))
        rate = learning_rate or 1.4 / math.sqrt(max(steps, 100) * max(rows.widths))
        return cls(rows.count, int(width), int(k), int(steps), int(batch_size), float(rate), int(seed))

    def at(self, step: int) -> tuple[float, bool]:
        """The learning rate, which rises briefly and falls over the last three tenths, and whether to revive features.

        A feature counts as dead after a twentieth of the training, or after the rows on which an average one fires
        100 times if those are more. None is revived in the last fifth, since it could no longer be fitted.
        """
        rate = min(1.0, (step + 1) / min(1000, 1 + self.steps // 20), (self.steps - step) / (0.3 * self.steps))
        patience = max(20, self.steps // 20, math.ceil(100 * self.width / self.k / self.batch_size))
        return rate * self.learning_rate, 0 < step <= 0.8 * self.steps and step % patience == 0
