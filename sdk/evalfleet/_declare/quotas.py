"""`quotas`: ceilings on what an eval may take of a model's quota."""

from collections.abc import Mapping

from evalfleet_core.base.checks import check_amount, quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.quotas.exchange import UNITS, Unit

Quotas = Mapping[str, Mapping[str, float]]

DEFAULT_PATIENCE_S = 1800

_KEYS = {f"{unit}_per_min": unit for unit in UNITS}
_EXAMPLE = 'as in quotas={"gpt-5": {"requests_per_min": 500, "tokens_per_min": 200_000}}'


def check_quotas(quotas: object) -> Quotas:
    if not isinstance(quotas, Mapping | None):
        raise InputError(f"quotas must be a dict, {_EXAMPLE}, not {quote(quotas)}.")
    for model, quota in (quotas or {}).items():
        if not (isinstance(model, str) and isinstance(quota, Mapping) and quota and set(quota) <= set(_KEYS)):
            raise InputError(
                f"The quota of {quote(model)} cannot be {quote(quota)}. "
                f"Give {' or '.join(_KEYS)}, or both, {_EXAMPLE}."
            )
        for key, most in quota.items():
            check_amount(f"{key} of {quote(model)}", most, whole=False)
            if not most:
                raise InputError(f"{key} of {quote(model)} must be more than 0.")
    return {model: dict(quota) for model, quota in (quotas or {}).items()}


def ceilings_per_s(quotas: Quotas, model: str) -> dict[Unit, float]:
    """Return a model's ceilings. A prefix that a library takes off, as in `openai/gpt-5`, does not matter."""
    named = (quota for name, quota in quotas.items() if _bare(name) == _bare(model))
    return {_KEYS[key]: most / 60 for key, most in (quotas.get(model) or next(named, {})).items()}


def _bare(model: str) -> str:
    return model.rpartition("/")[2]
