"""What a process and the keeper of a provider's state tell each other, once that provider has pushed back."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Unit = Literal["requests", "tokens"]
UNITS: tuple[Unit, Unit] = ("requests", "tokens")
MAX_WANTED = 1000
NEVER = -1e12


class Provider(NamedTuple):
    """What one quota covers."""

    origin: str
    model: str
    key_digest: str

    def __str__(self) -> str:
        return f"{self.model} at {self.origin}" if self.model else self.origin


class Refusal(NamedTuple):
    """A request that a quota refused, or a reply whose headers said that the quota is used up."""

    turn: int | None
    """The number of the turn in which it was sent, if it had to ask for one."""
    unit: Unit
    retry_after_s: float
    hinted_per_s: float | None
    """The rate that the reply's headers imply."""


@dataclass
class News:
    """What a process has seen since it last asked, and what it wants to send. Times are on its own clock."""

    now: float = 0
    sent: list[tuple[float, float, float]] = field(default_factory=list)
    """A time, and the requests and estimated tokens that were sent then. Refused ones are taken off again."""
    extra_tokens: float = 0
    """By how many tokens the estimates fell short."""
    refusals: list[Refusal] = field(default_factory=list)
    error: str = ""
    """The last refusal or failure."""
    failed_at: float = NEVER
    new_failures: list[float] = field(default_factory=list)
    """When each request was sent whose first try has failed, other than for a quota."""
    answered: bool = False
    """Whether any HTTP reply has come."""
    succeeded_at: float = NEVER
    success_sent_at: float = NEVER
    wanted: list[float] = field(default_factory=list)
    """The estimated tokens of each request that is ready to be sent, in order."""
    waiting: int = 0
    """How many requests are held, with those that may not be sent again yet."""
    ceilings_per_s: dict[Unit, float] = field(default_factory=dict)
    in_doubt: bool = False
    """Whether a request keeps failing, so that it matters whether other processes' requests succeed."""

    def is_sound(self) -> bool:
        rates = [*self.ceilings_per_s.values(), *(one.hinted_per_s or 1 for one in self.refusals)]
        times = (self.now, self.failed_at, self.succeeded_at, self.success_sent_at, *self.new_failures)
        numbers = (*times, self.extra_tokens, *rates, *self.wanted, *(n for sent in self.sent for n in sent))
        return min(rates, default=1) > 1 / -NEVER and all(abs(number) <= -NEVER for number in numbers)


@dataclass
class Standing:
    """The answer to `News`: when to send, and how the provider is doing. Times are on the asker's clock."""

    delays_s: list[float] = field(default_factory=list)
    """From now, for the first so many of the wanted requests."""
    first_turn: int = 0
    """The number of the first of those turns."""
    ask_again_s: float = 0
    is_paced: bool = False
    """Whether each request must still ask."""
    is_down: bool = False
    has_new_failures: bool = False
    """Whether a request that was sent after the last success has failed."""
    failing_s: float = 0
    """For how long nothing has succeeded, since something failed."""
    error: str = ""
    answered: bool = False
    succeeded_at: float = NEVER
    success_sent_at: float = NEVER
