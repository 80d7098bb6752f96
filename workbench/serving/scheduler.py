"""Runs the model for a server, on one thread. Between two steps, it takes in new jobs and drops abandoned ones.

The token loop and its thread last only while there is work. So an idle server keeps no cache, and no team of OpenMP
threads either, whose mere presence slows torch on other threads by a quarter.
"""

import logging
import queue
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from ..decoding.checks import fault_alone, fault_of, mixed_loop
from ..decoding.continuation import Continuation
from ..decoding.token_loop import TokenLoop
from ..execution.session import Session
from ..hooks.state import isolated
from .errors import Refusal
from .jobs import Choice, Job, Piece

log = logging.getLogger("workbench.serving")


@contextmanager
def token_loop(model: nn.Module, rows: int | None) -> Iterator[TokenLoop]:
    """A loop that no attached hook reaches."""
    with isolated(), Session(model) as session:
        if (fault := fault_of(session.engine) or fault_alone(session.engine)) is not None:
            raise ValueError(f"This model cannot be served: {fault}.")
        with mixed_loop(session.engine, rows) as loop:
            yield loop


class Scheduler:
    """Any thread may call its methods. A job is delivered the last piece of every choice, or else a refusal."""

    def __init__(self, model: nn.Module, rows: int | None) -> None:
        self._model, self._rows = model, rows
        self._orders: queue.SimpleQueue[tuple[Job, bool] | None] = queue.SimpleQueue()  # and whether a job is wanted
        self._texts: dict[Continuation, tuple[Job, Choice]] = {}
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="workbench-serve-scheduler", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._orders.put((job, True))

    def cancel(self, job: Job) -> None:
        """Frees its rows before the next step. It does nothing to a job that is finished."""
        self._orders.put((job, False))

    def stop(self) -> None:
        """Waits for the step that is under way. Unfinished jobs are told nothing."""
        self._is_stopping = True
        self._orders.put(None)
        self._thread.join()

    def _run(self) -> None:
        while not self._is_stopping:
            order = self._orders.get()
            if order is not None and order[1]:
                worker = threading.Thread(target=self._work_from, args=order[:1], name="workbench-serve-model")
                worker.start()
                worker.join()
            del order  # an idle server holds no request's activations

    def _work_from(self, first: Job) -> None:
        """Runs until no text is left."""
        self._enter(first)
        try:
            with token_loop(self._model, self._rows) as loop:
                loop.add(first.texts)
                while self._take_orders(loop):
                    self._report(loop, loop.step())
        except BaseException as error:  # a hook may even call exit(), and no client must be left waiting
            log.exception("A step failed, and with it every request that was under way.")
            for job in {job for job, _ in self._texts.values()}:
                job.deliver(Refusal.of_failure(error))
        self._texts.clear()

    def _enter(self, job: Job) -> None:
        self._texts |= {choice.continuation: (job, choice) for choice in job.choices}

    def _take_orders(self, loop: TokenLoop) -> bool:
        """Returns whether there is another step to take."""
        while not self._orders.empty() and (order := self._orders.get()) is not None:
            job, is_wanted = order
            if is_wanted:
                self._enter(job)
                loop.add(job.texts)
            else:
                self._drop(loop, job)
        return loop.is_busy and not self._is_stopping

    def _drop(self, loop: TokenLoop, job: Job) -> None:
        for text in job.texts:
            if self._texts.pop(text, None) is not None and not text.is_finished:
                loop.cancel(text)

    def _report(self, loop: TokenLoop, advanced: Iterable[Continuation]) -> None:
        pieces: dict[Job, list[Piece]] = defaultdict(list)
        for text in advanced:
            if text not in self._texts:  # another text of its job has just failed
                continue
            job, choice = self._texts[text]
            if text.error is not None:
                self._drop(loop, job)
                job.deliver(_refusal_for(job, text.error))
                continue
            pieces[job].append(choice.next_piece())
            if choice.transcript.is_stopped and not text.is_finished:
                loop.stop(text)
                pieces[job].append(choice.next_piece())
            if text.is_finished:
                del self._texts[text]
        for job, new in pieces.items():
            job.deliver(new)


def _refusal_for(job: Job, error: BaseException) -> Refusal:
    if job.request.edits:
        return Refusal(f"The model failed with the request's `edits`: {error}", "edits")
    log.error("A request for %r failed.", job.request.model, exc_info=error)
    return Refusal.of_failure(error)
