"""`evalfleet delete`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import click

from evalfleet_cli.commands import options
from evalfleet_cli.commands.experiments import connect
from evalfleet_cli.output import answer, confirmed
from evalfleet_core.base.errors import EvalfleetError, InputError, RegistryError
from evalfleet_core.base.figures import command_line, count, safe
from evalfleet_core.client import deleting, suites
from evalfleet_core.model.deletion import Deletion


@click.command()
@options.experiment_or_suite
@click.option("--yes", is_flag=True, help="Do not ask before deleting.")
def delete(reference: str, yes: bool) -> None:
    """Remove an ended experiment or suite for good.

    It says what would go, and which verdicts used the experiment, and then asks. Those verdicts stay.
    """
    with connect() as registry:
        try:
            suite = suites.named(registry, reference, summary=False)
            doomed = suite["experiments"] if suite else [registry.experiment(reference, summary=False)]
        except RegistryError as error:
            if error.status == 404 and yes:
                with suppress(RegistryError):
                    deleting.scrub(registry)  # It finishes a deletion that was cut short.
            raise
        stored_id = suite["suite_id"] if suite else doomed[0]["experiment_id"]
        plans = [deleting.plan(registry, one["experiment_id"]) for one in doomed]
        if suite:
            answer([f"This removes {safe(stored_id)}, with {count(len(doomed), 'experiment')}."])
        answer(line for plan in plans for line in _plan_lines(plan))
        if not (yes or confirmed("Delete it?")):
            raise InputError("Nothing was deleted. Answer y, or pass --yes.")
        deleting.remove(registry, stored_id)
        try:
            deleting.scrub(registry)
        except RegistryError as error:
            again = command_line("delete", stored_id, "--yes")
            raise EvalfleetError(
                f"{stored_id} is deleted, but its bytes are still in the store's files. {error} "
                f"Run `{again}` again to clear them."
            ) from None
    answer([f"Deleted {safe(stored_id)}."])


def _plan_lines(plan: Deletion) -> Iterator[str]:
    name = safe(plan["name"], 80)
    yield (
        f"This removes {safe(plan['experiment_id'])} of {name}: its config and cases, "
        f"{count(plan['results'], 'result')}, {count(plan['traces'], 'trace')}, and the code and scorers "
        "that only it used."
    )
    yield from _listed("It is the baseline of these, whose verdicts stay:", plan["baseline_of"])
    yield from _listed("It is in the anchor of these, whose verdicts stay:", plan["anchor_of"])
    yield from _listed("These were made from it, and keep their copies of its results:", plan["source_of"])
    if plan["is_last_baseline"]:
        yield f"{name} has no other passing run, so the next `--baseline previous` will have no baseline."


def _listed(heading: str, experiment_ids: Sequence[str]) -> list[str]:
    return [heading, *(f"  {safe(one)}" for one in experiment_ids)] if experiment_ids else []
