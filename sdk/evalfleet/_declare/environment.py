"""The check of an eval's `environment`."""

import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, cast

from evalfleet._declare.case import Case
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError


def check_environment(environment: object) -> Callable[[Case], Any] | None:
    if environment is None:
        return None
    # What `@contextmanager` returns can be called too, as a decorator.
    if isinstance(environment, AbstractContextManager | AbstractAsyncContextManager) or not callable(
        environment
    ):
        raise InputError(
            f"environment must be a function of the case, so that each trial gets its own, not {quote(environment)}."
        )
    try:
        inspect.signature(environment).bind(None)
    except TypeError as error:
        raise InputError(
            f"environment is called as environment(case), which does not fit: {error}."
        ) from None
    except ValueError:
        pass  # Some built-in functions have no signature.
    return cast(Callable[[Case], Any], environment)
