"""The `evalfleet` command, and the one place where an error becomes an exit code."""

import sys
from typing import Any

import click

from evalfleet_cli.commands import (
    comparing,
    datasets,
    deriving,
    fleet,
    keeping,
    operating,
    reading,
    running,
    starting,
    viewing,
)
from evalfleet_cli.exits import Exit, exit_for_error
from evalfleet_cli.output import tell
from evalfleet_cli.render.text import paint, safe
from evalfleet_core.base.errors import EvalfleetError
from evalfleet_core.base.startup import own_process


class _Commands(click.Group):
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
            import traceback

            tell(safe(traceback.format_exc().rstrip(), multiline=True))
        sys.exit(Exit.NO_VERDICT)


@click.group(
    cls=_Commands,
    commands=[
        *starting.COMMANDS,
        *running.COMMANDS,
        *deriving.COMMANDS,
        *reading.COMMANDS,
        *comparing.COMMANDS,
        *viewing.COMMANDS,
        *datasets.COMMANDS,
        *operating.COMMANDS,
        *fleet.COMMANDS,
        *keeping.COMMANDS,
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
