"""Finished spans on their way to the registry."""

import threading
import time
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.instrumentation.utils import suppress_instrumentation
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.trace import Status

from evalfleet._client.link import Link
from evalfleet_core.base.errors import RegistryError

_BATCH_SPANS = 1000
_BATCH_BYTES = 4_000_000
_REST_S = 60
"""After an outage, for which the traced code need not wait again at each span."""


class Outbox:
    """Keeps each span until the registry has answered for it."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._lock = threading.RLock()
        self._waiting: deque[ReadableSpan] = deque()
        self._lost: Counter[str] = Counter()
        self._rest_until = 0.0

    def add(self, span: ReadableSpan, stamps: Mapping[str, str], *, at_once: bool) -> None:
        """Never raises, since it is called as the user's span ends."""
        self._waiting.append(_sendable(span, stamps))
        if at_once or len(self._waiting) >= _BATCH_SPANS:
            self.offer()

    def offer(self) -> None:
        """Send what waits, if the registry is there. What goes wrong is for the next `flush` to raise."""
        if time.monotonic() >= self._rest_until:
            try:
                self._drain()
            except RegistryError:
                self._rest_until = time.monotonic() + _REST_S

    def flush(self) -> None:
        """Return once every span so far is stored. Spans that were refused raise an error, once."""
        self._drain()
        with self._lock:
            lost, self._lost, self._rest_until = self._lost, Counter(), 0
        if lost:
            raise RegistryError(
                f"{lost.total():,} spans were not stored. {' '.join(lost)}", 200, "spans_rejected"
            )

    def _drain(self) -> None:
        with self._lock, suppress_instrumentation():
            while self._waiting:
                batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH_SPANS))]
                try:
                    self._send(batch)
                except BaseException:
                    self._waiting.extendleft(reversed(batch))
                    raise

    def _send(self, batch: list[ReadableSpan]) -> None:
        request = encode_spans(batch)
        if len(batch) > 1 and request.ByteSize() > _BATCH_BYTES:
            del request
            self._send(batch[: len(batch) // 2])
            self._send(batch[len(batch) // 2 :])
            return
        try:
            response = self._link.registry.request(
                "POST", "/otel/v1/traces", request.SerializeToString(), content_type="application/x-protobuf"
            )
        except RegistryError as error:
            if error.status not in (400, 413):
                raise
            self._lost[str(error)] += len(batch)
            return
        answer = ExportTraceServiceResponse.FromString(response.content).partial_success
        if answer.rejected_spans:
            self._lost[answer.error_message] += answer.rejected_spans


def _sendable(span: ReadableSpan, stamps: Mapping[str, str]) -> ReadableSpan:
    """Stamped again, since a span with too many attributes drops its first. Protobuf takes no lone surrogates."""
    description = span.status.description
    return ReadableSpan(
        _utf8(span.name),
        span.context,
        span.parent,
        span.resource,
        _plain({**(span.attributes or {}), **stamps}),
        [Event(_utf8(event.name), _plain(event.attributes or {}), event.timestamp) for event in span.events],
        span.links,
        span.kind,
        status=Status(span.status.status_code, description and _utf8(description)),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )


def _plain(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {_utf8(key): _value(value) for key, value in attributes.items()}


def _value(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_value(item) for item in value]
    if isinstance(value, str) or (isinstance(value, int) and value.bit_length() > 63):
        return _utf8(value)
    return value


def _utf8(text: object) -> str:
    return str(text).encode(errors="backslashreplace").decode()
