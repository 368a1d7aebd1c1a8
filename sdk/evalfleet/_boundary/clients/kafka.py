"""The adapter for confluent-kafka, which connects in native code.

A producer does not tell its brokers' addresses, so `allow` knows them all as `kafka`.
"""

import sys
from collections.abc import Callable
from typing import Any

from evalfleet._boundary.connections import check_connection
from evalfleet._boundary.request import Address
from evalfleet._runtime.patches import patches


def install() -> None:
    producer = sys.modules["confluent_kafka"].Producer
    for name in vars(producer).keys() & {"produce", "produce_batch"}:
        patches.wrap(producer, name, _produce)


def _produce(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    check_connection(Address("kafka", None), "A message to")
    return original(*args, **kwargs)
