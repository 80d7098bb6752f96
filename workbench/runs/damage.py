"""Which of a run's files are missing or cut short. No values are read, so a listing can ask this of every run."""

from collections.abc import Callable
from functools import partial

from .artifacts import Artifacts
from .log import SHARD, LogReader, segment_file
from .record import Record


def damage_of(record: Record, log: LogReader, artifacts: Artifacts) -> list[str]:
    """A message for each such file."""
    segments = log.segments()
    gaps = sorted({(session, number - 1) for session, number in segments if number} - set(segments))
    missing = [segment_file(log.folder, segment, SHARD) for segment in gaps]
    if record.step is not None and not segments:
        missing.append(log.folder)
    found = [f"The log is damaged: {path} is missing. Restore it from a copy." for path in missing]
    checks: list[Callable[[], object]] = [partial(log.check, segment) for segment in segments]
    checks += [artifacts.all, *(partial(artifacts.check, artifact) for artifact in artifacts.intact())]
    for check in checks:
        try:
            check()
        except OSError as error:
            found.append(str(error))
    return found
