"""Inspect's samples as cases, and the pinned cases as samples again."""

import math
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from inspect_ai.dataset import Dataset, Sample
from inspect_ai.util import materialize_media
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from evalfleet._boundary import origin
from evalfleet._declare.case import Case
from evalfleet_core.base.errors import InputError

_BESIDE_THE_INPUT = ("choices", "description", "sandbox", "files", "setup")
_PLACES = ("<packages>/", "<project>/", "<cache>/")
"""What stands in a pinned path for the folders that each machine has elsewhere."""
_MEDIA = ("image", "audio", "video", "document")


class Samples:
    """A task's dataset, as this process has loaded it.

    A trial runs what its case pinned. Where the dataset here has the same, its own objects are used, since JSON
    cannot hold them all.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._own: dict[str, Sample] = {}
        for number, sample in enumerate(dataset, 1):
            sample = sample.model_copy(update={"id": number}) if sample.id is None else sample
            if self._own.setdefault(str(sample.id), sample) is not sample:
                raise InputError(f"The Inspect task's dataset has two samples with the id {sample.id!r}.")
        folders = sysconfig.get_path("purelib"), origin.project_root or Path.cwd(), Path.home() / ".cache"
        pairs = [(f"{folder}/", name) for folder, name in zip(folders, _PLACES, strict=True)]
        self._folders = sorted(pairs, key=lambda pair: -len(pair[0]))  # One may be inside another.

    def as_cases(self) -> Iterator[Case]:
        for case_id, sample in self._own.items():
            fields = self._fields(sample)
            is_plain = fields.keys() == {"input"}
            metadata = self.stored(sample.metadata or {})
            yield Case(fields["input"] if is_plain else fields, self.stored(sample.target), case_id, metadata)

    def sample_of(self, case_id: str, given: Any, target: Any, metadata: Mapping[str, Any]) -> Sample:
        fields = given if isinstance(given, dict) else {"input": given}
        own = self._own.get(case_id) or Sample("", id=case_id)
        target = own.target if _is_same(self.stored(own.target), target) else self._here(target or "")
        changed = {"target": target, "metadata": self.metadata_of(case_id, metadata)}
        if not _is_same(self._fields(own), fields):
            own = Sample.model_validate({**self._here(fields), "id": own.id})
        return own.model_copy(update=changed)

    def id_of(self, case_id: str) -> Any:
        return self._own[case_id].id if case_id in self._own else case_id

    def metadata_of(self, case_id: str, pinned: Mapping[str, Any]) -> dict[str, Any]:
        own = (self._own[case_id].metadata if case_id in self._own else None) or {}
        found = {}
        for key, value in pinned.items():
            if key in own and _is_same(stored := self.stored(own[key]), value):
                found[key] = own[key]
            elif key in own and _holds_objects(own[key]):
                raise InputError(
                    f"The metadata {key!r} of sample {case_id} is {stored!r:.200} here, which is not what was "
                    "pinned, and JSON cannot give its objects back. Install the same data as where the run started."
                )
            else:
                found[key] = self._here(value)
        return found

    def _fields(self, sample: Sample) -> dict[str, Any]:
        given: Any = sample.input
        if not isinstance(given, str):  # A message's id is new in every process.
            given = [message.model_dump(exclude={"id"}, exclude_none=True) for message in given]
        beside = {key: value for key in _BESIDE_THE_INPUT if (value := getattr(sample, key)) is not None}
        return dict(self.stored({"input": given, **beside}))

    def stored(self, value: Any) -> Any:
        """Return a value as JSON that is the same in every process and on every machine."""
        if isinstance(value, str):
            for folder, name in self._folders if value.startswith("/") else ():
                if value.startswith(folder):
                    return name + value[len(folder) :]
            return str.__str__(value)
        if value is None or type(value) in (bool, int):
            return value
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(value)
        if isinstance(value, Mapping):
            return {str(key): self.stored(own) for key, own in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.stored, value))
        if isinstance(value, set | frozenset):
            return sorted(map(self.stored, value), key=repr)
        if isinstance(value, BaseModel):
            return self.stored(
                {key: own for key, own in value if not (key == "id" and hasattr(value, "role"))}
            )
        return self.stored(to_jsonable_python(value, bytes_mode="base64", fallback=_described))

    def _here(self, value: Any) -> Any:
        """Undo what `stored` did to paths."""
        if isinstance(value, dict):
            return {key: self._here(own) for key, own in value.items()}
        if isinstance(value, list):
            return list(map(self._here, value))
        for folder, name in self._folders if isinstance(value, str) else ():
            if value.startswith(name):
                return folder + value[len(name) :]
        return value


async def with_media_inline(sample: Sample) -> Sample:
    """Read the files and URLs in the sample's messages, which Inspect does only for a dataset that is fixed."""
    if isinstance(sample.input, str) or all(isinstance(message.content, str) for message in sample.input):
        return sample
    messages = [message.model_copy(deep=True) for message in sample.input]
    for part in (part for message in messages for part in message.content_list if part.type in _MEDIA):
        kind = {"mp3": "audio/mpeg", "mov": "video/quicktime"}.get(form := getattr(part, "format", ""))
        kind = kind or (f"{part.type}/{form}" if form else getattr(part, "mime_type", None))
        setattr(part, part.type, await materialize_media(getattr(part, part.type), kind))
    return sample.model_copy(update={"input": messages})


def _is_same(own: Any, pinned: Any) -> bool:
    """Compare stored values. A path may only seem to be in one of our folders, as one inside a container does."""
    if own == pinned:
        return True
    if isinstance(own, dict) and isinstance(pinned, dict):
        return own.keys() == pinned.keys() and all(_is_same(own[key], pinned[key]) for key in own)
    if isinstance(own, list) and isinstance(pinned, list):
        return len(own) == len(pinned) and all(map(_is_same, own, pinned))
    if isinstance(own, str) and isinstance(pinned, str):
        pairs = (own, pinned), (pinned, own)
        return any(a.startswith(_PLACES) and b.endswith(a[a.index("/") :]) for a, b in pairs)
    return False


def _described(value: Any) -> Any:
    return (
        value.tolist()
        if hasattr(value, "tolist")
        else f"<{getattr(value, '__qualname__', type(value).__name__)}>"
    )


def _holds_objects(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_objects, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, str | int | float | None)
