"""The `evalfleet` command, and the one place where an error becomes an exit code."""

import sys
import traceback
from typing import Any

import click

from evalfleet_cli.commands import datasets, delete, experiments, explain, fleet, init, replay, run, store
from evalfleet_cli.output import Exit, tell
from evalfleet_cli.render.text import paint
from evalfleet_core.base.errors import EvalfleetError, InputError, RegistryError
from evalfleet_core.base.figures import safe
from evalfleet_core.base.startup import own_process


def exit_for_error(error: EvalfleetError) -> Exit:
    refused = isinstance(error, RegistryError) and error.status in (400, 404, 409, 413, 422)
    return Exit.BAD_INPUT if refused or isinstance(error, InputError) else Exit.NO_VERDICT


class _Commands(click.Group):
    """The group of commands, which lists them in their given order and catches their errors."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own_process()
        return super().__call__(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        # Left to Python or click, each of these would exit 1, which means that a gate failed.
        try:
            return super().invoke(ctx)
        except (click.UsageError, click.exceptions.Exit):
            raise
        except EvalfleetError as error:
            tell(f"{paint('Error:', 'bad')} {safe(str(error), multiline=True)}")
            sys.exit(exit_for_error(error))
        except KeyboardInterrupt:
            tell("Interrupted.")
        except SystemExit as error:
            tell(safe(f"Stopped by sys.exit({error.code!r})."))
        except BaseException:
            tell(safe(traceback.format_exc().rstrip(), multiline=True))
        sys.exit(Exit.NO_VERDICT)


@click.group(
    cls=_Commands,
    commands=[
        *(init.init, run.run, run.resume, run.retry, run.rescore, replay.replay),
        *(experiments.list_experiments, experiments.show, experiments.trace, experiments.export),
        *(experiments.compare, explain.explain, experiments.accept, fleet.view, datasets.dataset),
        *(fleet.status, experiments.pause, experiments.cancel, delete.delete),
        *(fleet.serve, fleet.worker, fleet.orchestrator, store.backup, store.restore, store.prune),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="evalfleet", message="evalfleet %(version)s")
def main() -> None:
    """Run agent evaluations that finish whatever crashes.

    Start with `evalfleet init` and `evalfleet run`, which need no server. EXP, wherever a command takes it, is an
    experiment's id, a unique prefix of it, or `latest`.

    \b
    Exit codes:
      0  completed, and passed every gate
      1  completed, but a gate failed
      2  bad usage or input; nothing was run
      3  no verdict: failed, unfinished, or a service is unreachable

    \b
    Environment:
      EVALFLEET_HOME          where the local store is kept (./.evalfleet)
      EVALFLEET_REGISTRY_URL  a registry to use instead of the local store
      EVALFLEET_API_KEY       that registry's key
      EVALFLEET_WORKSPACE_ID  the workspace (workspace_default)
      EVALFLEET_BROKER_URL    the standing fleet's Redis
      EVALFLEET_DATABASE_URL  the store's database (SQLite in the home folder)
    """
