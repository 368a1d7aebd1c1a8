"""docs/reference/commands.md leaves nothing out."""

import click

from evalfleet_cli.main import main
from tests.support import CHECKOUT


def test_the_reference_names_every_command_and_flag():
    page = (CHECKOUT / "docs/reference/commands.md").read_text(encoding="utf-8")
    words = {f"| `{name}" for name in main.commands}
    for command in main.commands.values():
        words |= {param.opts[0] for param in command.params if isinstance(param, click.Option)}
    assert {word for word in words if word not in page} == set()
