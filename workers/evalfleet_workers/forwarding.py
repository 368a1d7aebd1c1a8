"""Copying each stored trace to the user's own OpenTelemetry collector, at no risk to the run."""

import json
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from opentelemetry.instrumentation.utils import suppress_instrumentation
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags

from evalfleet_core.base.batches import batched
from evalfleet_core.base.version import __version__
from evalfleet_core.model.results import Span
from evalfleet_core.model.working import Commit
from evalfleet_core.traces import pool
from evalfleet_core.traces.attributes import SCOPE_VERSION
from evalfleet_core.traces.model_calls import SCOPE
from evalfleet_workers.leasing.leases import Leaseholder

log = logging.getLogger(__name__)

_MAX_WAITING_BYTES = 64_000_000
_BATCH_BYTES = 1_000_000
"""Well under the 4 MiB that a collector accepts over gRPC by default."""
_LINGER_S = 0.2
_FLUSH_S = 3
_MAX_FLUSH_S = 30
"""Closing waits this long for a collector that takes something at least every `_FLUSH_S`."""
_SCOPE = InstrumentationScope("evalfleet", __version__)


@contextmanager
def forwarding(leases: Leaseholder) -> Iterator[None]:
    """Forward what is stored, if `OTEL_EXPORTER_OTLP_*` names an endpoint. Leave it after `leases.close()`."""
    exporter = _exporter()
    if exporter is None:
        yield
        return
    with closing(Forwarder(exporter)) as forwarder:
        leases.on_stored = forwarder.offer
        yield


def _setting(name: str) -> str:
    general, specific = (os.environ.get(f"OTEL_EXPORTER_OTLP_{kind}{name}", "") for kind in ("", "TRACES_"))
    return specific.strip() or general.strip()


def _exporter() -> SpanExporter | None:
    if not _setting("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() == "none":
        return None
    protocol = _setting("PROTOCOL") or "http/protobuf"
    try:
        if protocol == "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

            return OTLPSpanExporter()
        if protocol == "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter

            exporter: SpanExporter = trace_exporter.OTLPSpanExporter()
            return exporter
        reason = f"OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc, not {protocol!r}."
    except ImportError:
        reason = f"Install opentelemetry-exporter-otlp-proto-{protocol.partition('/')[0]}."
    except Exception as error:
        reason = f"Check the OTEL_EXPORTER_OTLP_* variables: {error}"
    log.warning("Traces will not go to your collector. %s", reason)
    return None


class Forwarder:
    """A thread that exports traces. One that finds no room, or that the exporter gives up on, is dropped."""

    def __init__(self, exporter: SpanExporter, max_waiting_bytes: int = _MAX_WAITING_BYTES) -> None:
        self._exporter = exporter
        self._resource = Resource({"service.name": "evalfleet"}).merge(OTELResourceDetector().detect())
        self._room_bytes = max_waiting_bytes
        self._waiting: deque[Commit] = deque()
        self._offered = self._sent = self._exports = 0
        self._dropping = False
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, name="evalfleet-forwarder", daemon=True)
        self._thread.start()

    def offer(self, commit: Commit) -> None:
        """Queue a stored trace, or drop it. It never blocks."""
        size = _size(commit)
        with self._lock:
            self._offered += 1
            if size <= self._room_bytes:
                self._room_bytes -= size
                self._waiting.append({**commit, "evidence": ""})
                return
        self._note_drop()

    def close(self) -> None:
        self._closed.set()
        deadline, exports = time.monotonic() + _MAX_FLUSH_S, -1
        while exports < self._exports and time.monotonic() < deadline:
            exports = self._exports
            self._thread.join(_FLUSH_S)
        with self._lock:
            self._waiting.clear()
        if dropped := self._offered - self._sent:
            log.warning(
                "%d of %d traces did not reach your collector. The registry has them all.",
                dropped,
                self._offered,
            )
        self._exporter.shutdown()

    def _keep_sending(self) -> None:
        closed = False
        with suppress_instrumentation():
            while not closed:
                closed = self._closed.wait(_LINGER_S)
                while batch := self._take():
                    self._send(batch)

    def _take(self) -> list[Commit]:
        with self._lock:
            batch = next(batched(self._waiting, _size, _BATCH_BYTES), [])
            self._room_bytes += sum(_size(self._waiting.popleft()) for _ in batch)
        return batch

    def _send(self, batch: list[Commit]) -> None:
        failed = False
        try:
            for spans in batched(_whole_spans(batch), lambda item: item[2], _BATCH_BYTES):
                readable = [_readable(id_, span, self._resource) for id_, span, _ in spans]
                if self._exporter.export(readable) is SpanExportResult.SUCCESS:
                    self._exports += 1
                    continue
                failed = True
                if spans[0][2] <= _BATCH_BYTES:  # A huge span may be all that the collector refuses.
                    break
        except Exception as error:
            log.warning("Cannot export traces: %s", error)
            failed = True
        if failed:
            self._note_drop()
            return
        self._sent += len(batch)
        if self._dropping and not self._waiting:
            self._dropping = False
            log.warning("Your collector has caught up. It has %d of %d traces.", self._sent, self._offered)

    def _note_drop(self) -> None:
        if not self._dropping:
            self._dropping = True
            log.warning("Your collector is away or slow, so it will miss traces. The run is not affected.")


def _size(commit: Commit) -> int:
    return sum(len(body) for _, body in commit["spans"])


def _whole_spans(commits: list[Commit]) -> Iterator[tuple[str, Span, int]]:
    """Yield each span with its trace's id and its size, one at a time: a long trace is far larger whole."""
    for commit in commits:
        texts, entries = pool.split(commit["spans"])
        whole = pool.Pool(entries).whole
        for text in texts:
            span = json.loads(text)
            yield commit["trace_id"], whole(span), len(text) + pool.pooled_chars(span)


def _readable(trace_id: str, span: Span, resource: Resource) -> ReadableSpan:
    parent = span["parent_span_id"]
    code = StatusCode[span["status"].upper()]
    return ReadableSpan(
        span["name"],
        _context(trace_id, span["span_id"]),
        _context(trace_id, parent) if parent else None,
        resource,
        span["attributes"],
        [Event(event["name"], event["attributes"], event["time_ns"]) for event in span.get("events", [])],
        [Link(_context(link["trace_id"], link["span_id"])) for link in span.get("links", [])],
        kind=SpanKind[span.get("kind", "internal").upper()],
        status=Status(code, span.get("status_message") if code is StatusCode.ERROR else None),
        start_time=span["start_ns"],
        end_time=span["end_ns"],
        instrumentation_scope=_scope(span["attributes"]),
    )


def _scope(attributes: Mapping[str, Any]) -> InstrumentationScope:
    """Return the scope that a stored span names. evalfleet's own name none."""
    if SCOPE not in attributes:
        return _SCOPE
    return InstrumentationScope(str(attributes[SCOPE]), str(attributes.get(SCOPE_VERSION, "")))


def _context(trace_id: str, span_id: str) -> SpanContext:
    return SpanContext(int(trace_id, 16), int(span_id, 16), False, TraceFlags(TraceFlags.SAMPLED))
