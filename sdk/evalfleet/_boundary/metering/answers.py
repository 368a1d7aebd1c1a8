"""Gathering what a model's reply says and what it reports to have used, whole or streamed."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from evalfleet._boundary.metering.prompts import Object, tool_call
from evalfleet._boundary.rules.models import dicts
from evalfleet._boundary.rules.replies import Documents, More, at, pieces

_NESTED = ("message", "response", "delta", "x_groq", "interaction")
"""Where an event may hold the fields that a whole reply has at its top."""
_ENDINGS = ("finish_reason", "stop_reason", "stopReason", "finishReason", "done_reason")
_BEDROCK_COUNTS = {
    "inputTokens": ("x-amzn-bedrock-input-token-count", "inputTokenCount"),
    "outputTokens": ("x-amzn-bedrock-output-token-count", "outputTokenCount"),
    "cacheReadInputTokens": ("x-amzn-bedrock-cache-read-input-token-count", "cacheReadInputTokenCount"),
    "cacheWriteInputTokens": ("x-amzn-bedrock-cache-write-input-token-count", "cacheWriteInputTokenCount"),
}
"""By their names in Bedrock's converse, the counts that its invoke gives in a header or in a stream's last event."""


@dataclass
class _Part:
    kind: str
    choice: int
    values: list[Any] = field(default_factory=list)
    name: object = None
    call_id: object = None

    def as_part(self) -> Object:
        is_text = all(isinstance(value, str) for value in self.values)
        value = "".join(self.values) if is_text else self.values[0]
        if self.kind == "tool_call":
            return tool_call(self.call_id, self.name, value)
        return {"type": self.kind, "content": value}


class Answer:
    """One reply, as far as it has been heard."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        self.model: str | None = None
        self.usage: Object = {}
        """The counts as the provider names them. Those of a form that genai-prices cannot read are renamed."""
        self.terms: dict[str, str] = {}
        """What else the price depends on, such as the tier of service."""
        self.failed = False
        """Whether it told of an error, as a stream may after a status of 200."""
        self._documents = Documents()
        self._whole: list[bytes] | None = None
        self._is_first = True
        self._is_media = headers.get("content-type", "").startswith(("audio/", "image/"))
        self._parts: dict[Hashable, _Part] = {}
        self._endings: dict[int, str] = {}
        for name, (header, _) in _BEDROCK_COUNTS.items():
            if (count := headers.get(header, "")).isdecimal():
                self.usage[name] = int(count[:18])

    def feed(self, chunk: bytes) -> None:
        if self._is_media or not chunk:
            return
        if self._is_first and (start := chunk.lstrip()[:1]):
            # Trying a long document again at each chunk would take time in the square of its length.
            self._is_first, self._whole = False, [] if start in b"{[" else None
        if self._whole is None:
            self._read(chunk)
        else:
            self._whole.append(chunk)

    def finish(self) -> None:
        if self._whole:
            self._read(b"".join(self._whole))

    def messages(self) -> list[Object]:
        """Return a message for each of its choices, in the form of the GenAI conventions."""
        by_choice: dict[int, list[Object]] = {}
        for part in self._parts.values():
            if part.name or part.kind != "tool_call":  # A tool that the provider runs itself is not named.
                by_choice.setdefault(part.choice, []).append(part.as_part())
        return [
            {"role": "assistant", "parts": parts, "finish_reason": self._endings.get(choice, "unknown")}
            for choice, parts in sorted(by_choice.items())
        ]

    def _read(self, chunk: bytes) -> None:
        for document in self._documents.feed(chunk):
            if not isinstance(document, dict):
                continue
            for key, kind, value, name, call_id, choice in pieces(document):
                part = self._parts.get(key) or self._parts.setdefault(key, _Part(kind, choice))
                part.name, part.call_id = name or part.name, call_id or part.call_id
                if isinstance(value, More):
                    part.values.append(value)
                elif value:
                    part.values = [value]
            self._note(document)
            for inner in dicts(list(map(document.get, _NESTED))):
                self._note(inner)
            for each in dicts(document.get("choices") or document.get("candidates")):
                self._note_ending(each, index if isinstance(index := each.get("index"), int) else 0)

    def _note(self, fields: Object) -> None:
        if isinstance(model := fields.get("model") or fields.get("modelVersion"), str):
            self.model = model or self.model
        self.failed |= bool(fields.get("error"))
        self._note_ending(fields, 0)
        if fields.get("object") == "response" and isinstance(status := fields.get("status"), str):
            self._endings[0] = status
        for usage in _usages(fields):
            # Later counts are totals so far, and an event may leave at null or 0 those that it does not know.
            self.usage |= {k: v for k, v in usage.items() if v or (v == 0 and k not in self.usage)}
            self._note_terms(usage)
        self._note_terms(fields)

    def _note_ending(self, fields: Object, choice: int) -> None:
        if isinstance(ending := next(filter(None, map(fields.get, _ENDINGS)), None), str):
            self._endings[choice] = ending

    def _note_terms(self, fields: Object) -> None:
        if tier := fields.get("service_tier") or fields.get("serviceTier") or fields.get("trafficType"):
            self.terms["service_tier"] = str(at(tier, "type") or tier).lower().removeprefix("on_demand_")
        if speed := fields.get("speed"):
            self.terms["speed"] = str(speed)


def _usages(fields: Object) -> Iterator[Object]:
    usage = fields.get("usage") or fields.get("usageMetadata") or fields.get("meta")
    if isinstance(usage, dict):
        if billed := usage.get("billed_units"):  # Cohere
            yield _renamed(at(billed, "input_tokens"), at(billed, "output_tokens"))
        elif "total_input_tokens" in usage:  # Gemini's interactions
            yield {
                "promptTokenCount": usage["total_input_tokens"],
                "candidatesTokenCount": usage.get("total_output_tokens"),
                "thoughtsTokenCount": usage.get("total_thought_tokens"),
                "cachedContentTokenCount": usage.get("total_cached_tokens"),
            }
        else:
            yield usage
    if "prompt_eval_count" in fields or "eval_count" in fields:  # Ollama
        yield _renamed(fields.get("prompt_eval_count") or 0, fields.get("eval_count"))
    if metrics := fields.get("amazon-bedrock-invocationMetrics"):
        yield {name: at(metrics, key) for name, (_, key) in _BEDROCK_COUNTS.items()}
    if predictions := fields.get("predictions"):  # Vertex AI's embeddings
        counts = [at(each, "embeddings", "statistics", "token_count") for each in dicts(predictions)]
        yield _renamed(sum(count for count in counts if isinstance(count, int)) or None, None)


def _renamed(input_tokens: object, output_tokens: object) -> Object:
    return {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}
