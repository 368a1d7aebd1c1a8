"""`replay`: one stored trial again, in the foreground."""

import shutil
from typing import Any

import click

from evalfleet_cli.commands import options
from evalfleet_cli.output import Exit, answer, answer_json, reserve_stdout, tell
from evalfleet_cli.render.replay import difference_lines, likeness_lines
from evalfleet_cli.render.trace import trace_lines
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.figures import safe
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.startup import importing


@click.command()
@options.experiment
@click.argument("case_id", callback=options.valid_text)
@options.trial(default=0, help="Which trial, counting from 0.")
@click.option("--pinned", is_flag=True, help="Run the experiment's own code, and not the working tree's.")
@click.option("--file", "target", metavar="FILE[:NAME]", help="The eval, if it is not where it was.")
@click.option("--live", is_flag=True, help="Send to the provider what the recording cannot answer.")
@click.option("--pdb", is_flag=True, help="Open the debugger at an exception of the agent's or a scorer's.")
@options.as_json
def replay(as_json: bool, **asked: Any) -> None:
    """Run one trial again here, on the model's recorded replies.

    Tools run again, with the guard and the stubs on. It stores nothing, needs no provider's key and has no
    deadline, so breakpoint() works. It stops at the first request that differs, shows how, and exits 3.
    """
    with importing():
        from evalfleet_orchestrator import replay as replaying

    if asked["pinned"] and asked["target"]:
        raise InputError("Give --pinned or --file, not both.")
    stdout = reserve_stdout() if as_json else None
    request = replaying.ReplayRequest(**asked)
    stored, ended = replaying.replay(Settings.from_env(), request, lambda text: tell(safe(text)))
    result, difference = ended.get("result"), ended.get("difference")
    differing = difference_lines(difference, stopped=result is None) if difference else []
    if as_json:
        if differing:
            tell("\n".join(differing))
        named = result or {"case_id": stored["case_id"], "trial": stored["trial"]}
        answer_json({**named, "difference": difference} if difference else named, stdout)
    elif result:
        told = trace_lines(ended["trace"], result, shutil.get_terminal_size((160, 24)).columns)
        answer([*told, "", *differing, *likeness_lines(stored, result, ended["trace"])])
    else:
        answer(differing)
    failed = result and (result["outcome"] != "ok" or result["scorer_errors"])
    click.get_current_context().exit(
        Exit.GATE_FAILED if failed else Exit.PASSED if result else Exit.NO_VERDICT
    )
