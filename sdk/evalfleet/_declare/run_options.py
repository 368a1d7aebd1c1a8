"""The arguments of `Eval.run()`."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from evalfleet_core.base.checks import check_count, check_name, json_fault, name_fault, quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import to_json
from evalfleet_core.model.experiments import Gates, Selection

_MAX_COUNT = 2**31 - 1


class RunOptions(NamedTuple):
    """What one call of `Eval.run()` asks for, in the forms that the command's flags take."""

    selection: Selection
    overrides: dict[str, Any]
    gates: Gates
    concurrency: int | None
    resume: str | None

    @classmethod
    def checked(
        cls,
        cases: object,
        limit: int | None,
        config: object,
        baseline: object,
        concurrency: int | None,
        resume: str | None,
    ) -> Self:
        selection: Selection = {} if cases is None else {"case_ids": _case_ids(cases)}
        if limit is not None:
            selection["limit"] = check_count("limit", limit, _MAX_COUNT)
        if concurrency is not None:
            check_count("concurrency", concurrency, _MAX_COUNT)
        if resume is not None and name_fault(resume):
            raise InputError(
                f"resume must be an experiment's id, such as report.experiment_id, not {quote(resume)}."
            )
        gates: Gates = {} if baseline is None else {"baseline": _reference(baseline)}
        return cls(selection, check_config(config), gates, concurrency, resume)


def check_config(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise InputError(f"config must be a dict, not {quote(value)}.")
    config = {check_name("In config, the name", key): own for key, own in (value or {}).items()}
    if fault := json_fault(config):
        raise InputError(f"config{fault}")
    return dict(json.loads(to_json(config)))


def _case_ids(cases: object) -> list[str]:
    if isinstance(cases, str | bytes | Mapping) or not isinstance(cases, Iterable):
        raise InputError(f"cases must be a list of case ids, not {quote(cases)}. Write cases=[...].")
    ids = {check_name("In cases, the id", str(one) if type(one) is int else one) for one in cases}
    if not ids:
        raise InputError("cases is empty, so there is nothing to run. Leave it out to run every case.")
    return sorted(ids)


def _reference(baseline: object) -> str:
    reference = getattr(baseline, "experiment_id", baseline)
    if not isinstance(reference, str) or name_fault(reference):
        raise InputError(
            f'baseline must be a report, an experiment\'s id or "previous", not {quote(baseline)}.'
        )
    return reference
