import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import evalfleet
from evalfleet import Eval, InputError, scorers
from evalfleet_orchestrator.cases import read_cases


def test_public_names_and_version():
    public = """
        Budget Case Client ContextItem ContextManifest Eval Report Run Score __version__ compare
        command_agent from_inspect run_command
        conversation http_agent per_trial rate_limit record_usage role scorers simulated_user start_experiment tool
        EvalfleetError ExperimentFailed InputError RegistryError RegistryUnavailable SideEffectBlocked
    """
    assert set(evalfleet.__all__) == set(public.split())
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert evalfleet.__version__ == project["version"]


def test_declaring_an_eval_loads_nothing_heavy():
    code = "import sys, evalfleet; evalfleet.Eval('e', data='absent.jsonl', task=str); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "evalfleet" in loaded
    assert not loaded & {"celery", "redis", "fastapi", "sqlalchemy", "pydantic", "httpx", "numpy"}


def test_data_is_found_beside_the_file_that_declares_the_eval(tmp_path):
    (tmp_path / "e.py").write_text("import evalfleet\nev = evalfleet.Eval('e', data='c.jsonl', task=str)")
    ev = runpy.run_path(str(tmp_path / "e.py"))["ev"]
    (tmp_path / "c.jsonl").write_text('{"id": "a", "input": 1}')
    assert [case_id for case_id, _ in read_cases(ev)] == ["a"]
    assert [scorer.name for scorer in ev.scorers] == ["exact_match"]


def test_the_shape_of_the_task_is_read():
    async def agent(question, *, case): ...

    for task, shape in [(agent, (True, True)), (lambda case: 1, (False, False)), (str, (False, False))]:
        ev = Eval("e", data=[], task=task)
        assert (ev.task_is_async, ev.task_takes_case) == shape


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "a\nb"}, "control character"),
        ({"name": "x" * 201}, "longer than 200"),
        ({"data": {"input": 1}}, "data must be"),
        ({"task": "agent"}, "task must be a function"),
        ({"task": lambda: 1}, "takes one input"),
        ({"task": lambda a, b: 1}, "takes one input"),
        ({"task": lambda a: (yield)}, "task yields"),
        ({"scores": scorers.exact_match}, "must be a list"),
        ({"scores": ["exact_match"]}, "must be a function"),
        ({"scores": [scorers.exact_match, {"name": "exact_match", "scorer": lambda: 1}]}, "Two scorers"),
        ({"scores": [{"name": "exact"}]}, "A named scorer"),
        ({"scores": [{"scorer": scorers.exact_match, "best": "lower"}]}, "may have"),
        ({"scores": [{"scorer": scorers.exact_match, "better": "less"}]}, "not 'less'"),
        ({"scores": [{"scorer": scorers.exact_match, "range": (5, 1)}]}, "lowest value and then"),
        ({"scores": [{"scorer": scorers.exact_match, "range": (0, "5")}]}, "lowest value and then"),
        ({"scores": [{"scorer": scorers.exact_match, "range": (float("nan"), 1)}]}, "lowest value and then"),
        ({"scores": [{"scorer": scorers.exact_match, "range": 5}]}, "lowest value and then"),
        ({"fields": {"question": "input"}}, "fields cannot map 'question'"),
        ({"stubs": {print: 1}}, "is not text"),
        ({"trials": 0}, "trials must be"),
        ({"config": {"client": object()}}, r"config\['client'\] is of type object"),
        ({"files": "*.txt"}, "must be a list"),
        ({"timeout_s": 0}, "timeout_s must be"),
        ({"scorer_timeout_s": float("nan")}, "scorer_timeout_s must be"),
    ],
)
def test_a_bad_argument_is_refused_at_once(arguments, message):
    with pytest.raises(InputError, match=message):
        Eval(**{"name": "e", "data": [], "task": str, **arguments})


def test_run_refuses_a_bad_concurrency():
    with pytest.raises(InputError, match="concurrency must be"):
        Eval("e", data=[], task=str).run(concurrency=0)
