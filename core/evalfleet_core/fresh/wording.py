"""How what fresh trials have found is put into words, in the terminal and the viewer alike."""

from evalfleet_core.base.figures import count, usd_or_unknown
from evalfleet_core.fresh.model import Explanation, Spent


def sentences(found: Explanation) -> list[str]:
    suspects = [*found["files"], *map(".".join, found["keys"])] if found["cause"] == "unknown" else []
    return [
        found["reason"],
        *found["notes"],
        *([f"Still suspected: {count(len(suspects), 'change')}."] if suspects else []),
        *(f"Ruled out: {text[0].lower()}{text[1:]}" for text in found["ruled_out"]),
    ]


def spent(on: Spent) -> str:
    return fresh_trials(on["trials"], on["cost_usd"])


def fresh_trials(trials: int, cost_usd: float) -> str:
    return count(trials, "fresh trial") + (f" for {usd_or_unknown(cost_usd)}" if cost_usd else "")
