"""One row of a dataset."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Case:
    """A case, as given in `Eval(data=...)` and as passed to a task or scorer that declares `case`.

    `trial` (from 0) and `config` are filled in when the case runs; in `data` they are ignored.
    """

    input: Any
    expected: Any = None
    id: str | int | None = None
    """The id is always text when the case runs. If none is given, it is derived from the input."""
    metadata: dict[str, Any] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    trial: int = 0
    config: dict[str, Any] = field(default_factory=dict)
    state: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """Data that one try's stubs and its task share. It starts empty, is not stored, and does not reach scorers."""
