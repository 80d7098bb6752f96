"""The folder of one training: a checkpoint while it lasts, and the dictionary once it is done."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from ...features.dictionary import Dictionary
from ...features.formats import saelens
from ...features.loading import load_features
from ...features.variable import Features
from ...room import require_disk
from ...store.interrupts import InterruptGuard
from .training_steps import TopKFit

_CHECKPOINT, _LOCK = "checkpoint.safetensors", ".training.lock"
_SECONDS_BETWEEN = 300
_SETTINGS = "workbench_training"  # their key in a checkpoint, and in the finished dictionary's metadata


class TrainingFolder:
    """With no path, it keeps nothing. A training goes on only with the `settings` with which it began."""

    def __init__(self, path: str | os.PathLike[str] | None, settings: dict[str, Any], resume: bool) -> None:
        self._path, self._settings = None if path is None else Path(path).expanduser(), settings
        if self._path and not resume and any((self._path / name).exists() for name in (_CHECKPOINT, saelens.OPTIONS)):
            raise FileExistsError(
                f"{path} holds a dictionary or a checkpoint already. Pass resume=True to go on with it, or another to=."
            )

    def finished(self) -> Dictionary | None:
        if self._path is None or not (self._path / saelens.OPTIONS).exists():
            return None
        module = load_features(self._path).module
        self._require_same(module.metadata.get(_SETTINGS, {}))
        return module

    @contextmanager
    def keeping(self, fit: TopKFit) -> Iterator[Callable[[], None]]:
        """Restores `fit`, and gives a function to call after each step. Ctrl-C waits until a step is whole."""
        if self._path is None:
            yield lambda: None
            return
        file, due = self._path / _CHECKPOINT, time.monotonic() + _SECONDS_BETWEEN
        guard = InterruptGuard(TopKFit.step, TrainingFolder._write)

        def after_step() -> None:
            nonlocal due
            if time.monotonic() >= due:
                self._write(fit, file)
                due = time.monotonic() + _SECONDS_BETWEEN
            guard.deliver()

        with _alone_in(self._path):
            if file.exists():
                self._restore(fit, file)
            size = sum(x.nbytes for x in fit.buffers())
            require_disk(size, self._path, "A checkpoint of this training", "Choose another folder with to=.")
            guard.install()
            try:
                yield after_step
            except BaseException:
                if not fit.is_in_step and fit.steps > 0:
                    self._write(fit, file)
                raise
            finally:
                guard.remove()

    @property
    def metadata(self) -> dict[str, Any]:
        """What the finished dictionary must carry, so that a resumed training knows it."""
        return {_SETTINGS: self._settings}

    def finish(self, features: Features) -> Features:
        if self._path is not None:
            features.save(self._path)
            (self._path / _CHECKPOINT).unlink(missing_ok=True)
        return features

    def _write(self, fit: TopKFit, file: Path) -> None:
        draft = file.with_suffix(".partial")
        save_file(
            {name: x.cpu() for name, x in fit.state_dict().items()}, draft, {_SETTINGS: json.dumps(self._settings)}
        )
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(file)

    def _restore(self, fit: TopKFit, file: Path) -> None:
        try:
            with safe_open(file, "pt") as opened:
                self._require_same(json.loads(opened.metadata()[_SETTINGS]))
        except SafetensorError as error:
            raise ValueError(f"{file} is damaged ({error}). Delete it to train from the start.") from None
        fit.load_state_dict(load_file(file))

    def _require_same(self, began: dict[str, Any]) -> None:
        if changed := [key for key, value in self._settings.items() if began.get(key) != value]:
            details = "; ".join(f"{key} was {began.get(key)} and is {self._settings[key]}" for key in changed)
            raise ValueError(f"{self._path} is from a training with other settings or activations: {details}.")


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise RuntimeError(f"Another training is writing to {folder}.") from None
    with lock:
        yield
