"""Asking Redis whether it can serve as the broker."""

import re

from celery import Celery

from evalfleet_core.base.errors import InputError
from evalfleet_core.model.working import MAX_ERROR_CHARS
from evalfleet_workers.broker.app import FINALIZER_QUEUE, TRIAL_QUEUE


def broker_error(app: Celery) -> str | None:
    """Return why Redis cannot serve now, or None if it can. It raises for a cluster, which never will."""
    from redis.exceptions import RedisError, ResponseError

    try:
        # Like a worker's wait for a task, it names two keys that a cluster would keep apart.
        app.backend.client.exists(TRIAL_QUEUE, FINALIZER_QUEUE)
    except ValueError:
        raise InputError("EVALFLEET_BROKER_URL must look like redis://HOST:PORT/NUMBER.") from None
    except (RedisError, OSError) as error:
        if isinstance(error, ResponseError) and re.search("(?i)cluster|slot", str(error)):
            raise InputError(
                "EVALFLEET_BROKER_URL names a Redis in cluster mode, which Celery's queues cannot use. "
                "Name a single Redis, or use sentinel:// for one that fails over."
            ) from None
        return brief(error)
    return None


def brief(error: Exception) -> str:
    """Word an error for the registry. Redis's own would list a Sentinel's connections, with their settings."""
    cause = error.__cause__ or error
    return (str(cause).partition(" : ")[0].strip() or type(cause).__name__)[:MAX_ERROR_CHARS]
