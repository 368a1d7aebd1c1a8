"""Experiments as the rows of `list`."""

from collections import defaultdict
from collections.abc import Container, Sequence

from evalfleet_cli.render.report import status_word
from evalfleet_cli.render.text import command, paint, titled, when
from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.base.figures import as_json, count, safe, score
from evalfleet_core.model.experiments import CONFIG_KEY, DIGEST_KEY, Experiment
from evalfleet_core.model.verdict import Verdict
from evalfleet_core.suites.arms import arm_of, settings_label
from evalfleet_core.suites.cost import spent

_SCORES_LISTED = 3
_SETTINGS_LISTED = 4
_SETTING_CHARS = 60
_TITLES = "Experiment", "Name", "Config", "Started", "Status", "Verdict", "Trials", "Errors", "Cost", "Scores"


def listing_lines(experiments: Sequence[Experiment], stalled: Container[str] = ()) -> list[str]:
    if not experiments:
        return [f"No experiments yet. Start one with {command('run', 'FILE')}"]
    varying = _varying_keys(experiments)
    rows = [_row(experiment, varying[experiment["name"]], stalled) for experiment in experiments]
    # A column with no title and no cell takes no room.
    titles = [
        title if any(cells) else ""
        for title, *cells in zip((*_TITLES, "Suite", "Compared"), *rows, strict=True)
    ]
    return titled(titles, rows, right={6, 7, 8})


def _varying_keys(experiments: Sequence[Experiment]) -> dict[str, set[str]]:
    """Return, for each eval, the keys of its config that are not the same in all of these runs."""
    first: dict[str, Experiment] = {}
    varying = defaultdict[str, set[str]](set)
    for experiment in experiments:
        own, other = experiment["config"], first.setdefault(experiment["name"], experiment)["config"]
        keys = (own.keys() | other.keys()) - {CONFIG_KEY, DIGEST_KEY}
        varying[experiment["name"]] |= {
            key for key in keys if as_json(own.get(key)) != as_json(other.get(key))
        }
    return varying


def _row(experiment: Experiment, varying: set[str], stalled: Container[str]) -> list[str]:
    summary, progress = summary_of(experiment), experiment["progress"]
    scores = [f"{safe(name, 30)} {score(stats['value'])}" for name, stats in summary["stats"].items()]
    return [
        safe(experiment["experiment_id"]),
        paint(safe(experiment["name"], 40), "strong"),
        _some(_settings(experiment, varying), _SETTINGS_LISTED),
        when(experiment["started_at"]),
        paint("stalled", "warning") if experiment["experiment_id"] in stalled else status_word(experiment),
        _verdict(experiment),
        f"{progress['done']:,}/{progress['total']:,}",
        paint(f"{summary['errors']:,}", "bad") if summary["errors"] else "0",
        spent([experiment]),
        _some(scores, _SCORES_LISTED),
        safe(experiment["suite_id"] or ""),
        _compared(experiment["verdict"]),
    ]


def _settings(experiment: Experiment, varying: set[str]) -> list[str]:
    """Return what sets the run apart: its arm, what differs in its eval's other runs, and what `--set` gave."""
    config, plan = experiment["config"], experiment["plan"]
    keys = dict.fromkeys([*arm_of(experiment), *sorted(varying), *(plan.get("set_keys", ()) if plan else ())])
    return [safe(settings_label({key: config[key]}), _SETTING_CHARS) for key in keys if key in config]


def _some(items: Sequence[str], limit: int) -> str:
    return ", ".join([*items[:limit], *([f"+{len(items) - limit} more"] if len(items) > limit else [])])


def _verdict(experiment: Experiment) -> str:
    if (verdict := experiment["verdict"]) is None:
        return ""
    result = paint(verdict["result"], "good" if verdict["result"] == "pass" else "bad")
    return f"{result}, accepted" if experiment["accepted_at"] else result


def _compared(verdict: Verdict | None) -> str:
    if not (verdict and verdict["baseline"]):
        return ""
    return f"{count(verdict['compared_cases'], 'case')} with {safe(verdict['baseline'])}"
