"""A scorer as an eval holds it, and the reading of what it returns."""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any, TypeVar, cast

from evalfleet_core.base.checks import check_name, is_async, is_generator, name_fault, quote, without_partials
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import redact
from evalfleet_core.model.experiments import ScorerSpec
from evalfleet_core.model.scale import MAX_SCORE, USUAL_SCALE, Scale

ARGUMENTS = (
    *("input", "output", "expected", "metadata", "tool_calls", "tool_requests"),
    *("usage", "duration_s", "error", "case"),
)

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class Score:
    """A value with its explanation: a bool, a number in its scorer's range, or None to abstain.

    `name` defaults to the scorer's. Where a scorer returns a dict, the keys are the names.
    """

    value: float | None
    name: str | None = None
    comment: str | None = None
    metadata: Any = None


def inline(fn: _Function) -> _Function:
    """Mark a built-in scorer as cheap and non-blocking, so that it may be called on the event loop."""
    # `functools.wraps` copies attributes, so the mark names the one function that it holds for.
    vars(fn)["_evalfleet_inline"] = fn
    return fn


def factory(fn: _Function) -> _Function:
    """Mark a function that makes a scorer, so that it is refused where the scorer itself belongs."""
    vars(fn)["_evalfleet_factory"] = fn
    return fn


def reads(key: str | None) -> Callable[[_Function], _Function]:
    """Mark a built-in scorer as having nothing to check without this part of `expected`. None is all of it."""

    def mark(fn: _Function) -> _Function:
        vars(fn)["_evalfleet_reads"] = key
        return fn

    return mark


class Scorer:
    """A named scoring function, to be called with the keyword arguments listed in `parameters`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str | None = None,
        scale: Scale = USUAL_SCALE,
        *,
        has_env: bool = False,
    ) -> None:
        if not callable(fn) or isinstance(fn, type):
            raise InputError(f"A scorer must be a function, such as scorers.exact_match, not {quote(fn)}.")
        inner = without_partials(fn)
        if getattr(inner, "_evalfleet_factory", None) is inner:
            raise InputError(f"{inner.__name__} makes a scorer, so call it: scorers.{inner.__name__}(...).")
        if name is None:
            name = getattr(fn, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)
            name = "lambda" if name == "<lambda>" else name
        self.name = check_name("The scorer name", name)
        if is_generator(fn):
            raise InputError(f"The scorer {name!r} yields. Return a dict to give several scores.")
        self.fn = fn
        self.scale = scale
        self.is_async = is_async(fn)
        self.inline = getattr(inner, "_evalfleet_inline", None) is inner
        # By its globals, because `functools.wraps` gives a user's wrapper the `__module__` of ours.
        self.built_in = getattr(inner, "__globals__", {}).get("__name__", "").startswith("evalfleet.scorers.")
        self.parameters, self.declares_error = _arguments(fn, name, has_env)
        self.reads: str | None = getattr(inner, "_evalfleet_reads", None) if self.built_in else None

    def __repr__(self) -> str:
        return f"Scorer({self.name!r})"

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        """Score a trial. A missing output is not left to equal a missing `expected`."""
        is_empty = arguments.get("expected", ...) is None and arguments.get("output", ...) is None
        return None if is_empty and self.needs_expected else self.fn(**arguments)

    @functools.cached_property
    def needs_expected(self) -> bool:
        """Whether it can only score a case that has `expected`.

        One of the user's own can score others if it has a default for it, asks whether it has one, or never
        reads it.
        """
        if "expected" not in self.parameters:
            return False
        inner = without_partials(self.fn)
        if self.built_in:
            return hasattr(inner, "_evalfleet_reads")
        declared = inspect.signature(self.fn).parameters.get("expected")
        if declared is None or declared.default is not declared.empty:
            return False
        function = inspect.unwrap(inner if inspect.isroutine(inner) else type(inner).__call__)
        return not hasattr(function, "__code__") or _relies_on(function.__code__, "expected")

    def spec(self) -> ScorerSpec:
        from evalfleet._declare.fingerprint import spec_of

        return cast(ScorerSpec, spec_of(self.name, self.fn) | self.scale.document())


def _relies_on(code: CodeType, variable: str) -> bool:
    """Whether the code reads the variable, and never tests it for None or for truth."""
    uses = [
        following
        for one, following in itertools.pairwise(dis.get_instructions(code))
        if one.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE"))
        and variable in (one.argval if isinstance(one.argval, tuple) else (one.argval,))
    ]
    is_tested = any("JUMP" in use.opname and "_IF_" in use.opname for use in uses) or any(
        use.opname in ("TO_BOOL", "UNARY_NOT", "COPY") or use.argrepr == "None" for use in uses
    )
    return bool(uses) and not is_tested


def _arguments(fn: Callable[..., Any], name: str, has_env: bool) -> tuple[tuple[str, ...], bool]:
    """Return the arguments to pass, and whether `error` is among those that the scorer names."""
    known = f"A scorer takes any of these by name: {', '.join(ARGUMENTS)}."
    offered = (*ARGUMENTS, "env") if has_env else ARGUMENTS
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        raise InputError(f"Cannot read the arguments of the scorer {name!r}. {known}") from None
    declared, takes_all = [], False
    for parameter in parameters:
        if parameter.kind is parameter.VAR_KEYWORD:
            takes_all = True
        elif parameter.kind is parameter.VAR_POSITIONAL:
            continue
        elif parameter.name in offered:
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise InputError(f"The scorer {name!r} takes {parameter.name!r} by position only. {known}")
            declared.append(parameter.name)
        elif parameter.default is parameter.empty and parameter.name == "env":
            raise InputError(
                f"The scorer {name!r} asks for env, and the eval has no environment= to give it."
            )
        elif parameter.default is parameter.empty:
            raise InputError(f"The scorer {name!r} asks for the unknown argument {parameter.name!r}. {known}")
    bound = _bound_names(fn)
    # `**kwargs` has `case.env`. With `env` too, no such scorer could score a stored output.
    wanted = dict.fromkeys([*ARGUMENTS, *declared] if takes_all else declared)
    passed = tuple(argument for argument in wanted if argument not in bound)
    return passed, "error" in declared and "error" in passed


def _bound_names(fn: Callable[..., Any]) -> set[str]:
    """Return the arguments that partials have fixed, which a trial must not override."""
    if not isinstance(fn, functools.partial):
        return set()
    positional = list(inspect.signature(fn.func).parameters)[: len(fn.args)]
    return {*fn.keywords, *positional, *_bound_names(fn.func)}


def read_scores(
    scorer_name: str, returned: object, scale: Scale = USUAL_SCALE
) -> tuple[dict[str, Score], dict[str, str]]:
    """Return the scores and the errors in what a scorer returned, both by name.

    Each score has its `name`, and a `value` that is a float on the scale, or None. One unusable value in a dict
    does not spoil the others. An unusable name is an error under the scorer's own.
    """
    entries: Any
    if isinstance(returned, Score) and returned.name is not None:
        entries = [(returned.name, returned)]
    else:
        entries = returned.items() if isinstance(returned, Mapping) else [(scorer_name, returned)]
    scores: dict[str, Score] = {}
    errors: dict[str, str] = {}
    for name, entry in entries:
        if name is not scorer_name and (fault := name_fault(name)):
            errors[scorer_name] = redact(f"The score name {quote(name)} {fault}.")
            continue
        name = str.__str__(name)
        raw, comment, metadata = (
            (entry.value, entry.comment, entry.metadata) if isinstance(entry, Score) else (entry, None, None)
        )
        try:
            scores[name] = Score(
                _value(raw, scale), name, None if comment is None else str(comment), metadata
            )
        except Exception:
            shown = quote(redact(raw) if isinstance(raw, str) else raw)
            errors[name] = redact(
                f"Returned {shown}, but a score is a bool, a number in {scale.interval} or None."
            )
    return scores, errors


def _value(raw: Any, scale: Scale) -> float | None:
    if raw is None:
        return None
    if getattr(raw, "shape", None) == ():
        raw = raw.item()
    # `float` would also parse text, and take an array of one number.
    if isinstance(raw, str | bytes | bytearray) or hasattr(raw, "shape"):
        raise ValueError
    value = float(raw)
    if not scale.holds(value) or abs(value) > MAX_SCORE:
        raise ValueError
    return value or 0.0
