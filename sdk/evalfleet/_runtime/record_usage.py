"""`record_usage`, which counts a model call that does not pass the boundary."""

from evalfleet._runtime.trial import current_trial
from evalfleet_core.base.checks import check_amount, check_name
from evalfleet_core.base.errors import InputError
from evalfleet_core.traces import model_calls as names


def record_usage(
    model: str,
    *,
    input_tokens: int = 0,
    output_tokens: int = 0,
    cached_tokens: int = 0,
    cost_usd: float | None = None,
    provider: str | None = None,
) -> None:
    """Count one model call that evalfleet does not see, such as an in-process model's.

    Outside an eval it does nothing, and a call that has been counted at the wire is not counted again.

    `cached_tokens` are the part of `input_tokens` that came from a cache. Without `cost_usd`, the model's
    price is looked up.
    """
    trial = current_trial()
    if trial is None:
        return
    check_name("The model's name", model)
    check_amount("input_tokens", input_tokens, whole=True)
    check_amount("output_tokens", output_tokens, whole=True)
    check_amount("cached_tokens", cached_tokens, whole=True)
    if cached_tokens > input_tokens:
        raise InputError(f"input_tokens ({input_tokens}) must include cached_tokens ({cached_tokens}).")
    attributes: dict[str, str | float] = {
        names.MODEL[0]: model,
        names.INPUT_TOKENS[0]: input_tokens,
        names.OUTPUT_TOKENS[0]: output_tokens,
        names.CACHED_TOKENS[0]: cached_tokens,
    }
    if cost_usd is not None:
        check_amount("cost_usd", cost_usd, whole=False)
        attributes[names.COST_USD[0]] = cost_usd
    if provider is not None:
        attributes[names.PROVIDER[0]] = provider
    # The call has been paid for, so it is named as one only once the span is past the budget's check.
    span = trial.tracer.start_span(f"chat {model}")
    span.set_attributes({names.OPERATION: "chat", **attributes})
    span.end()
    trial.stop_if_over_budget()
