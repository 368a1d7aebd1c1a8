"""Reaching the registry: the configured one, or one started in this process."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from evalfleet_core.base.errors import InputError, RegistryError
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.startup import importing
from evalfleet_core.client.registry import Registry, patience

_BUSY_PATIENCE_S = 600


def require_local_store(settings: Settings) -> None:
    if not (settings.database_url or (settings.home / "registry.db").exists()):
        raise InputError(
            f"There are no experiments in {settings.home}. Start one with `evalfleet run FILE`, "
            "or set EVALFLEET_HOME or EVALFLEET_REGISTRY_URL."
        )


@contextmanager
def connect(settings: Settings, *, create: bool = True, protocol: bool = False) -> Iterator[Registry]:
    """Yield a client of the configured registry, or else of one that serves the local store from this process.

    With `create=False`, a local store that does not exist yet is an `InputError`. With `protocol`, a local
    registry also serves the Atlan protocol.
    """
    if settings.registry_url:
        with closing(Registry(settings.registry_url, settings.api_key, settings.workspace_id)) as registry:
            yield registry
        return
    if not create:
        require_local_store(settings)
    with importing():
        from evalfleet_registry.server import embedded

    with (
        embedded(settings, protocol=protocol) as (url, key),
        closing(Registry(url, key, settings.workspace_id)) as registry,
    ):
        yield registry.using(retry=_wait_out_a_busy_machine)


def _wait_out_a_busy_machine(error: RegistryError, failing_s: float) -> bool:
    """A registry in this process cannot be away. If it gives no answer in time, it has lacked a turn on a CPU."""
    return failing_s < _BUSY_PATIENCE_S if error.status == 0 else patience(3)(error, failing_s)
