"""A command loads only what it needs."""

import subprocess
import sys

import pytest

EVAL = 'from evalfleet import Eval; echo = Eval("echo", data=[{"input": 1, "expected": 1}], task=lambda n: n)'
LIST_MODULES = """
    import atexit, sys
    import probe
    from evalfleet_cli.main import main

    atexit.register(lambda: probe.log([name for name, module in sys.modules.items() if module]))
    main()
"""


def test_a_first_run_and_a_report_leave_the_rest_unloaded(project):
    project.write("echo.py", EVAL)
    project.write("command.py", LIST_MODULES)
    project.python("command.py", "run", "echo.py")
    project.python("command.py", "show", "latest")

    ran, shown = map(set, project.calls())
    assert {"celery", "evalfleet_workers.leasing.leases"} <= ran - shown
    unused = {"alembic", "jinja2", "prometheus_client", "redis", "evalfleet_registry.atlan.otlp"}
    assert unused & (ran | shown) == set()


@pytest.mark.parametrize(
    "start", ["from evalfleet_cli.main import main", "runpy.run_module('evalfleet_cli')"]
)
def test_on_windows_the_command_says_to_use_wsl_before_it_imports_anything(start):
    code = f"import runpy, sys; sys.platform = 'win32'; sys.modules.update(click=None, evalfleet_core=None); {start}"
    ended = subprocess.run([sys.executable, "-c", code, "list"], capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stdout) == (2, "")
    assert ended.stderr == "The evalfleet command needs Linux or macOS, so on Windows run it in WSL.\n"
