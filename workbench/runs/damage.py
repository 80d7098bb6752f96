"""Which of a run's files are missing or cut short. No values are read, so a listing can ask this of every run."""

from collections.abc import Callable
from functools import partial

from .artifacts import Artifacts
from .log import LogReader


def damage_of(log: LogReader, artifacts: Artifacts) -> list[str]:
    """A message for each such file."""
    found = log.missing()
    checks: list[Callable[[], object]] = [partial(log.check, segment) for segment in log.segments()]
    checks += [artifacts.all, *(partial(artifacts.check, artifact) for artifact in artifacts.intact())]
    for check in checks:
        try:
            check()
        except OSError as error:
            found.append(str(error))
    return found
