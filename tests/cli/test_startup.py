"""A command loads only what it needs."""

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
    assert {"celery", "evalfleet_registry.store.scheduling.commits"} <= ran - shown
    unused = {"alembic", "jinja2", "prometheus_client", "redis", "rich", "evalfleet_registry.atlan.otlp"}
    assert unused & (ran | shown) == set()
