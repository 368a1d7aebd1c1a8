"""Reading a large experiment a stretch at a time, so that a request can stop at its deadline and the next go on.

Results have no index but their number, because each one would slow every commit. They never change, though, so
what a process has learned from a stretch holds for as long as the stretch has as many results.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

from sqlalchemy import BigInteger, ColumnElement, Connection, and_, bindparam, func, select

from evalfleet_registry.store.experiments import cases
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.schema import results

TRIALS = 1500
"""The trials in one stretch, or as near as whole cases allow."""

IN_STRETCH = and_(
    results.c.experiment_key == bindparam("key"),
    results.c.number >= bindparam("start"),
    results.c.number < bindparam("stop", type_=BigInteger),
)
_COUNT = select(func.count()).where(IN_STRETCH)

T = TypeVar("T")


class Stretch(NamedTuple):
    """A range of an experiment's trial numbers, and the positions of the cases that they are of."""

    experiment_key: int
    numbers: range
    positions: range
    known_stored: int | None

    @property
    def bounds(self) -> dict[str, int]:
        """The parameters of `IN_STRETCH`."""
        return {"key": self.experiment_key, "start": self.numbers.start, "stop": self.numbers.stop}

    @property
    def of_cases(self) -> ColumnElement[bool]:
        return cases.resolved.c.position.between(self.positions[0], self.positions[-1])

    def stored(self, conn: Connection) -> int:
        """Return how many of its trials have a result."""
        if self.known_stored is not None:
            return self.known_stored
        return conn.execute(_COUNT, self.bounds).scalar_one()


def of(conn: Connection, experiment: ExperimentRow) -> Iterator[Stretch]:
    """Yield the experiment's stretches in order, up to the last result. Their bounds never change."""
    trials = experiment.trials
    last = select(results.c.number).where(results.c.experiment_key == experiment.key)
    highest = conn.scalar(last.order_by(results.c.number.desc()).limit(1))
    step = max(1, TRIALS // trials)
    for first in range(0, 0 if highest is None else highest // trials + 1, step):
        numbers = range(first * trials, (first + step) * trials)
        planned = numbers[: max(0, experiment.total - numbers.start)]
        stored = len(planned) if experiment.done == experiment.total else None
        yield Stretch(experiment.key, numbers, range(first, first + step), stored)


class Memory(Generic[T]):
    """What this process has learned so far, for the few questions that were asked last.

    `new` takes a question, and returns what is known of it at first.
    """

    def __init__(self, questions: int, new: Callable[[Any], T]) -> None:
        self._entry = lru_cache(questions)(lambda question, *_: (threading.Lock(), new(question)))

    @contextmanager
    def of(self, conn: Connection, experiment: ExperimentRow, question: Hashable) -> Iterator[T]:
        """Lend what was learned to one request at a time. If that one fails, nothing half learned is kept."""
        lock, learned = self._entry(question, conn.engine, experiment.id)
        with lock:
            try:
                yield learned
            except BaseException:
                self._entry.cache_clear()
                raise
