"""All of Celery's configuration. The broker carries only hints, so nothing here need be durable."""

import ssl
from typing import Any

from celery import Celery

from evalfleet_core.base.sentinels import SCHEME, Sentinels

TRIAL_QUEUE = "evalfleet.trials"
FINALIZER_QUEUE = "evalfleet.finalizer"
URGENT, ORDINARY = 0, 3
"""Message priorities. Redis serves the lower number first."""

_SOCKET_TIMEOUT_S = 3
_OVERDUE_S = 2
"""A wait for a task is answered each second. This long after, its connection is taken for dead, and made anew."""


def create_app(broker_url: str | None) -> Celery:
    """Make the app, on Redis or, with no URL, in this process's memory."""
    app = Celery("evalfleet", fixups=[])
    app.conf.update(
        accept_content=["json"],
        result_accept_content=["json"],
        task_default_queue=TRIAL_QUEUE,
        task_publish_retry=False,
        result_expires=24 * 3600,
        worker_enable_remote_control=False,
        worker_disable_rate_limits=True,
        **(_redis(broker_url) if broker_url else _MEMORY),
    )
    # A chord finds its backend through the default app.
    app.set_default()
    return app


_MEMORY: dict[str, Any] = {
    "broker_url": "memory://",
    "result_backend": "cache+memory://",
    "broker_transport": "evalfleet_workers.broker.in_memory:Transport",
    # The window already bounds what is waiting, and there is no other worker to leave it for.
    "worker_prefetch_multiplier": 0,
}


def _redis(url: str) -> dict[str, Any]:
    tls = {"ssl_cert_reqs": ssl.CERT_REQUIRED} if url.startswith("rediss://") else None
    timeouts = {"socket_timeout": _SOCKET_TIMEOUT_S, "socket_connect_timeout": _SOCKET_TIMEOUT_S}
    failover: dict[str, Any] = {}
    if url.startswith(SCHEME):
        url, master_name, password = Sentinels.parse(url)
        failover = {"master_name": master_name, "sentinel_kwargs": {"password": password, **timeouts}}
    return {
        "broker_url": url,
        "result_backend": url,
        "result_backend_transport_options": failover,
        "broker_use_ssl": tls,
        "redis_backend_use_ssl": tls,
        "redis_socket_timeout": _SOCKET_TIMEOUT_S,
        "redis_socket_connect_timeout": _SOCKET_TIMEOUT_S,
        "broker_connection_retry_on_startup": True,
        "broker_connection_max_retries": None,
        "broker_channel_error_retry": True,
        "broker_transport_options": {
            # Redelivery is the registry's job, so an acknowledgement never goes to Redis. One that failed
            # there would cost the worker that slot for good.
            "ack_emulation": False,
            "priority_steps": [URGENT, ORDINARY],
            "health_check_interval": _OVERDUE_S,
            **timeouts,
            **failover,
        },
        # As many unacknowledged tasks as slots. `Lookahead` says when each is acknowledged.
        "worker_prefetch_multiplier": 1,
        "worker_enable_prefetch_count_reduction": False,
        "worker_cancel_long_running_tasks_on_connection_loss": False,
    }
