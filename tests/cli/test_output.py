import itertools
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from evalfleet_cli.commands import experiments
from evalfleet_cli.main import main
from evalfleet_cli.output import answer, answer_json
from evalfleet_cli.render.text import paint
from evalfleet_core.base.errors import EvalfleetError, InputError


def test_output_stops_quietly_when_its_reader_leaves():
    reader, writer = os.pipe()
    os.close(reader)
    lines = map(str, range(1_000_000))
    with os.fdopen(writer, "w") as stream:
        answer(lines, stream)
    assert list(itertools.islice(lines, 1))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_not_mistaken_for_a_whole_export():
    with Path("/dev/full").open("w") as stream, pytest.raises(EvalfleetError, match="No space left"):
        answer(["line"], stream)


def test_a_file_gets_no_colour_and_json_is_always_utf8(tmp_path):
    with (tmp_path / "out").open("w", encoding="ascii") as stream:
        answer([paint("é", "bad")], stream)
        answer_json("é", stream)
    assert (tmp_path / "out").read_bytes() == '\\xe9\n"é"\n'.encode()


@pytest.mark.parametrize(
    ("error", "code", "said"),
    [
        (InputError("no \x1b[2J"), 2, "Error: no \\x1b[2J\n"),
        (ZeroDivisionError(), 3, "Traceback"),
        (EOFError(), 3, "Traceback"),
        (BrokenPipeError(32, "a socket"), 3, "Traceback"),
        (KeyboardInterrupt(), 3, "Interrupted"),
        (SystemExit(0), 3, "sys.exit(0)"),
        (SystemExit(1), 3, "sys.exit(1)"),
    ],
)
def test_no_error_passes_for_a_verdict(monkeypatch, error, code, said):
    def fail():
        raise error

    monkeypatch.setattr(experiments, "connect", fail)
    ended = CliRunner().invoke(main, ["show", "latest", "--json"])
    assert (ended.exit_code, ended.stdout) == (code, "")
    assert said in ended.stderr
