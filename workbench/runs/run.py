"""A run that this process writes."""

from __future__ import annotations  # `inspect.signature` would evaluate the names that are not imported

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from . import memmap
from .attempt import Attempt
from .config import as_dict
from .ending import ending_by
from .memmap import Memmap
from .naming import Identity
from .record import Record
from .sharing import Sharing

if TYPE_CHECKING:
    from transformers import TrainerCallback

    from .watch import Watcher


class Run(Attempt):
    """A folder that is named by a config, for the log and the artifacts of one experiment. See docs/runs.md.

    It has all that an opened run has for reading, such as `history`, `load`, `artifacts` and `info`. The ranks of a
    tensor-parallel model share each run that they make, and rank 0 writes it.

    Parameters
    ----------
    config
        A dict, a dataclass, an `argparse.Namespace` or a transformers config. The same again starts a new attempt.
    root
        The folder that holds the runs.
    resume
        Reopen the latest attempt, if there is one. Nothing in it changes until something is written.
    repeat
        A number that tells apart runs of one config that are meant to be several, such as with different seeds.

    Examples
    --------
    >>> with wb.Run({"model": "gpt2", "lr": 3e-4}) as run:
    ...     run.log(0, loss=0.7)
    >>> run.status
    'finished'
    """

    def __init__(
        self, config: Any, root: str | os.PathLike[str] = "runs", resume: bool = False, *, repeat: int = 0
    ) -> None:
        identity = Identity.of(own := as_dict(config))
        super().__init__(repeat, identity.secrets)
        self.config, self._mapped = own, set[str]()
        home = identity.home(Path(root).expanduser().resolve())
        self._sharing = Sharing(self, home, Record(identity.stored, repeat), resume)

    def log(self, /, step: int, *named: Mapping[str, Any], **values: Any) -> None:
        """Record a snapshot of numbers, texts, tensors and arrays at a step. They survive a kill once this returns.

        Parameters
        ----------
        step
            The number of the step.
        *named
            Dicts of values, for names that are not identifiers.
        **values
            Values by name. A name keeps its number of dims, and stays text or numbers.

        Examples
        --------
        >>> with wb.Run({"lr": 0.1}) as run:
        ...     run.log(0, {"train/loss": 0.7}, note="warming up")
        >>> run.series
        {'train/loss': 'number', 'note': 'text'}
        """
        if not all(isinstance(each, Mapping) for each in named):
            raise TypeError("Values need names: run.log(step, loss=0.7), or run.log(step, {'train/loss': 0.7}).")
        for each in named:
            values = {**each, **values}
        self._log(step, values)

    def save(self, name: str, value: Any) -> int:
        """Keep a result as a new version of an artifact, which `load` gives back.

        Parameters
        ----------
        name
            The artifact's name.
        value
            A tensor, an array, a DataArray, a Dataset, a DataFrame, a `Generation` or a matplotlib figure.

        Returns
        -------
        int
            The number of this version, counted from 0.

        Examples
        --------
        >>> import torch
        >>> with wb.Run({"lr": 0.1}) as run:
        ...     run.save("direction", torch.ones(768))
        0
        """
        return self._sharing.once(f"save {name!a}", lambda: self._save(name, value))

    def _save(self, name: str, value: Any) -> int:
        with self.writer.mutex:
            return self._artifacts.save(name, value).version

    def store(self, name: str = "capture", resume: bool = False) -> Path:
        """Get the path for a store of activations that belongs to this run.

        Parameters
        ----------
        name
            The artifact's name.
        resume
            Give the latest store of that name, if there is one, and not a new version. Pass it to `capture` too.

        Returns
        -------
        pathlib.Path
            The path to pass to `capture` as `to=`.

        Examples
        --------
        >>> model = wb.load("openai-community/gpt2")
        >>> with wb.Run({"study": "pets"}) as run:
        ...     acts = wb.capture(model, "A cat", "post_mlp", layers=[0], to=run.store("acts"))
        >>> run.load("acts")["post_mlp"].shape
        (1, 2, 768)
        """
        return self._sharing.once(f"store {name!a}", lambda: self._store(name, resume))

    def _store(self, name: str, resume: bool) -> Path:
        with self.writer.mutex:
            stores = [each for each in self._artifacts.versions(name) if each.kind == "store"] if resume else []
            if not stores:
                stores = [self._artifacts.planned(name, "store")]
                self._artifacts.commit(stores[-1])
            return self._artifacts.path(stores[-1])

    def memmap(
        self,
        name: str,
        shape: int | Sequence[int],
        dims: Sequence[str] | None = None,
        dtype: Any = "float32",
        coords: Mapping[str, Any] | None = None,
    ) -> Memmap:
        """Make an array on disk to fill bit by bit. `load` gives NaN for what was never written.

        In a resumed run, it starts with the values of the latest memmap of the same name and form.

        Parameters
        ----------
        name
            The artifact's name.
        shape
            The array's shape. It takes its full size on disk at once.
        dims
            A name for each axis.
        dtype
            The dtype on disk. A value that it would overflow or truncate is refused.
        coords
            The labels along some of the dims, by name.

        Returns
        -------
        Memmap
            It takes assignments of NumPy arrays and torch tensors, until it or the run is closed.

        Examples
        --------
        >>> with wb.Run({"study": "norms"}) as run:
        ...     norms = run.memmap("norms", (2, 3), dims=["layer", "sample"])
        ...     norms[0] = 1.5
        >>> run.load("norms").values.tolist()
        [[1.5, 1.5, 1.5], [nan, nan, nan]]
        """
        form = memmap.blank(name, shape, dims, dtype, coords)
        file = self._sharing.once(f"memmap {name!a}", lambda: self._memmap_file(name, form))
        return self.writer.closing.enter_context(self._sharing.memmap(name, file))

    def _memmap_file(self, name: str, form: tuple[Any, Any]) -> Path:
        artifacts = self._artifacts
        with self.writer.mutex:
            earlier = [artifacts.path(each) for each in artifacts.versions(name)[-1:] if each.kind == "memmap"]
            file = next((file for file in earlier if name not in self._mapped and memmap.has_form(file, *form)), None)
            if file is None or memmap.is_sealed(file):
                artifact, start_from = artifacts.planned(name, "memmap"), file
                memmap.create(file := artifacts.path(artifact), *form, start_from)
                artifacts.commit(artifact)
            self._mapped.add(name)
            return file

    def watch(
        self,
        model: Any,
        optimizer: Any,
        pctx: Any = None,
        every: int = 10,
        *,
        stats: bool | str | Iterable[str] = (),
        histograms: bool = False,
        start: int | None = None,
    ) -> AbstractContextManager[Watcher]:
        """Record what happens inside a model while it trains in a `with` block.

        Every step is also checked for NaNs and infinities: see `first_non_finite`. docs/runs.md lists the series.

        Parameters
        ----------
        model
            The model that is trained.
        optimizer
            The torch optimizer whose steps are counted.
        pctx
            Hooks, or a `PrecomputeContext`, to attach meanwhile. What they pass to `ctx.log` is recorded.
        every
            Record one step in this many.
        stats
            What to record statistics of in each layer: any of "activations", "weights", "gradients" and the names of
            variables, or True for the first three.
        histograms
            Whether to record histograms too. Without `stats`, this implies `stats=True`.
        start
            The number of the first step, if the optimizer keeps no count of its own.

        Returns
        -------
        context manager
            Its value has `step`, the number of the step under way.

        Examples
        --------
        >>> import torch
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=8, n_head=2))
        >>> optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(256, (2, 8))
        >>> with wb.Run(model.config) as run, run.watch(model, optimizer, every=2, stats="gradients"):
        ...     for step in range(3):
        ...         model(ids, labels=ids).loss.backward()
        ...         optimizer.step()
        ...         optimizer.zero_grad()
        >>> dict(run.history()["gradients/norm"].sizes)
        {'step': 2, 'layer': 2}
        """
        from .watch import Watcher

        return Watcher(self, pctx, every, stats, histograms).watching(model, optimizer, start)

    def callback(
        self, pctx: Any = None, every: int = 10, *, stats: bool | str | Iterable[str] = (), histograms: bool = False
    ) -> TrainerCallback:
        """Make a callback that does for transformers' `Trainer` what `watch` does, and keeps what the Trainer logs.

        Parameters
        ----------
        pctx
            Hooks, or a `PrecomputeContext`, to attach meanwhile. What they pass to `ctx.log` is recorded.
        every
            Record one step in this many. The steps are the Trainer's, which count from 1.
        stats, histograms
            Which statistics to record in each layer, as in `watch`.

        Returns
        -------
        transformers.TrainerCallback
            To pass as `Trainer(callbacks=[...])`.

        Examples
        --------
        >>> import torch
        >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        >>> model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=8, n_head=2))
        >>> rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (4, 8))]
        >>> settings = TrainingArguments("out", max_steps=2, save_strategy="no", dataloader_pin_memory=False)
        >>> with wb.Run(model.config) as run:
        ...     trainer = Trainer(model, settings, train_dataset=rows, callbacks=[run.callback(every=1, stats=True)])
        ...     result = trainer.train()
        {'train_runtime': ...}
        >>> run.history("weights/norm")["step"].values.tolist()
        [1, 2]
        """
        from .trainer import RunCallback
        from .watch import Watcher

        return RunCallback(Watcher(self, pctx, every, stats, histograms))

    def close(self) -> None:
        """Mark the run as finished, and seal its files. It can still be read. A `with` block does this at its end.

        Examples
        --------
        >>> run = wb.Run({"lr": 0.1})
        >>> run.close()
        >>> run.status
        'finished'
        """
        self._sharing.close(self, "finished", None)

    def __enter__(self) -> Self:
        self.writer.check()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            self._sharing.close(self, *ending_by(error, self._secrets))
        except OSError as failure:
            if error is None:
                raise
            error.add_note(str(failure))
