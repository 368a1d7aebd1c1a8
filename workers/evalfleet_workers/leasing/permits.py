"""Rate-limit permits and turns at a provider, from the registry, on this machine's clock."""

import time
from collections import deque

from evalfleet_core.base.errors import EvalfleetError, RegistryError, RegistryUnavailable
from evalfleet_core.base.values import redact
from evalfleet_core.client.registry import Registry
from evalfleet_core.quotas.exchange import News, Provider, Standing
from evalfleet_core.quotas.permits import RateLimit

_SAMPLES = 8


class Permits:
    """A reserver of permits in the client's workspace. While the registry is away it waits, until closed."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry.using(retry=self._wait_out)
        self._offsets_s: deque[float] = deque(maxlen=_SAMPLES)
        self._closed = False

    def __call__(self, limit: RateLimit, count: int) -> list[float]:
        if not self._offsets_s:
            self._reserve(limit, 0)
        times = self._reserve(limit, count)
        # The quickest recent answer compares the clocks best, so a slow one does not move its permits later.
        offset_s = min(self._offsets_s.copy())
        return [due + offset_s for due in times]

    def ask_about_provider(self, experiment_id: str, provider: Provider, news: News) -> Standing:
        self._check_open()
        body = {"provider": provider, "news": {**vars(news), "error": redact(news.error)}}
        return Standing(**self._registry.call("POST", f"experiments/{experiment_id}/provider", body))

    def close(self) -> None:
        self._closed = True

    def _reserve(self, limit: RateLimit, count: int) -> list[float]:
        self._check_open()
        answer = self._registry.call("POST", "permits", {**limit._asdict(), "count": count})
        self._offsets_s.append(time.monotonic() - answer["now"])
        return list(answer["times"])

    def _wait_out(self, error: RegistryError, failing_s: float) -> bool:
        self._check_open()
        return isinstance(error, RegistryUnavailable)

    def _check_open(self) -> None:
        if self._closed:
            raise EvalfleetError("The run has ended, so its rate limits give no more permits.")
