"""The errors that evalfleet raises.

EvalfleetError
├── InputError            bad usage or input; nothing was run
├── RegistryError         the registry refused a request
│   └── RegistryUnavailable   it could not be reached, or cannot serve now
├── ExperimentFailed      the experiment ended without a verdict
└── SideEffectBlocked     a side-effect tool was called in an eval without a stub
"""


class EvalfleetError(Exception):
    """The base of every error that evalfleet raises on purpose."""


class InputError(EvalfleetError, ValueError):
    """An eval, a file or an argument is wrong. The message says which, and how to mend it."""

    def __init__(self, *args: object, argument: str = "") -> None:
        super().__init__(*args)
        self.argument = argument
        """The argument of `Eval` that the message says to set, which a command may know as a flag."""


class RegistryError(EvalfleetError):
    """The registry refused a request. `status` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, message: str, status: int = 0, code: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class RegistryUnavailable(RegistryError):
    """The registry is away or overloaded, so the same request may succeed later."""


class ExperimentFailed(EvalfleetError):
    """The experiment failed or was left unfinished, so it gives no verdict."""

    def __init__(self, message: str, experiment_id: str = "") -> None:
        super().__init__(message)
        self.experiment_id = experiment_id


class SideEffectBlocked(EvalfleetError):
    """A side-effect tool was called during an eval, and no stub stands in for it."""


# A traceback then names each error as users import it.
for _error in (EvalfleetError, *EvalfleetError.__subclasses__(), RegistryUnavailable):
    _error.__module__ = "evalfleet"
