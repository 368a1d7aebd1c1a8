"""What fresh trials have found: a confirmation's cases, and an explanation."""

import re
from collections.abc import Iterator, Sequence

from evalfleet_cli.render.text import paint
from evalfleet_cli.render.verdict import Table, Untrusted, code_span
from evalfleet_core.base.figures import safe, score
from evalfleet_core.fresh.wording import sentences, spent
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.verdict import Verdict
from evalfleet_core.suites.arms import member_label
from evalfleet_core.wording import case_name

_CASES_SHOWN = 10
_SENTENCE_CHARS = 600
_LINE_CHARS = 400


def confirmation_table(verdict: Verdict | None) -> Table:
    header = "Case", "Score", "Baseline's code", "This run's", "Trials", "Drop"
    if not (found := verdict.get("confirmation") if verdict else None):
        return Table("", header, [])
    rows = [
        [
            Untrusted(case_name(case)),
            Untrusted(case["score"]),
            *(score(case[side]) for side in ("baseline", "candidate")),
            str(case["trials"]),
            "confirmed" if case["confirmed"] else "not confirmed",
        ]
        for case in found["cases"][:_CASES_SHOWN]
    ]
    return Table(f"Cases that fell, run again in {spent(found)}", header, rows)


def explanation_lines(experiment: Experiment, diff: Sequence[str]) -> Iterator[str]:
    if found := experiment["explanation"]:
        label = safe(member_label(experiment))
        yield from (
            "",
            f"{paint('Cause', 'strong')} of the drop in {label}: {paint(found['cause'], 'strong')}",
        )
        yield from (f"  {safe(text)}" for text in sentences(found))
        yield f"  {paint(f'Found in {spent(found)}.', 'quiet')}"
        for line in diff:
            shown = safe(line.expandtabs(4), _LINE_CHARS)
            yield "    " + (
                paint(shown, "good" if line[0] == "+" else "bad") if line[:1] in ("+", "-") else shown
            )


def explanation_markdown(experiment: Experiment, diff: Sequence[str]) -> Iterator[str]:
    if found := experiment["explanation"]:
        yield from (
            "",
            f"### Cause of the drop in {code_span(member_label(experiment))}: {found['cause']}",
            "",
        )
        yield from (f"- {code_span(text, _SENTENCE_CHARS)}" for text in sentences(found))
        yield f"- Found in {spent(found)}."
        if lines := [safe(line.expandtabs(4), _LINE_CHARS) for line in diff]:
            fence = "`" * (1 + max(map(len, re.findall("`+", "\n".join(["``", *lines])))))
            yield from ("", f"{fence}diff", *lines, fence)
