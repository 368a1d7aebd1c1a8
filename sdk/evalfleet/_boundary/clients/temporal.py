"""The adapter for Temporal's client, whose gRPC is in Rust."""

import sys
from collections.abc import Callable
from typing import Any

from evalfleet._boundary.connections import check_connection
from evalfleet._boundary.request import locate
from evalfleet._runtime.patches import patches


def install() -> None:
    # Every call asks for the connection, whether or not that is open already.
    patches.wrap(sys.modules["temporalio.service"]._BridgeServiceClient, "_connected_client", _use)


def _use(original: Callable[..., Any], client: Any) -> Any:
    check_connection(locate(f"//{client.config.target_host.rpartition('://')[2]}").address, "Temporal at")
    return original(client)
