"""A suite starts whole or not at all."""

import pytest

from evalfleet_cli.commands.options import parse_overrides, parse_sweeps
from evalfleet_core.base.errors import InputError
from evalfleet_orchestrator.start import sweeps, targets


def declare(name, **arguments):
    given = "".join(f", {key}={value}" for key, value in arguments.items())
    cases = "" if "dataset" in arguments else ', data=[{"input": 1, "expected": "1"}]'
    return f'from evalfleet import *\n{name} = Eval("{name}", task=lambda x: str(x){cases}{given})\n'


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a,b", ["a", "b"]),
        ("openai/gpt-5, llama3:8b ", ["openai/gpt-5", "llama3:8b"]),
        ("0,0.5,true,null,007,NaN", [0, 0.5, True, None, "007", "NaN"]),
        ('1,"1",true', [1, "1", True]),
        ('"Hi, you","",it\'s', ["Hi, you", "", "it's"]),
        ('[1,2],{"a":1,"b":[2,3]},x=y,big[1m]', [[1, 2], {"a": 1, "b": [2, 3]}, "x=y", "big[1m]"]),
    ],
)
def test_swept_values_are_split_at_the_commas_outside_json(text, values):
    assert repr(parse_sweeps((f"k={text}",))) == repr({"k": values})


@pytest.mark.parametrize(
    ("pairs", "said"),
    [
        (("k",), "takes KEY=A,B"),
        (("k=",), "is empty"),
        (("k=a,",), "is empty"),
        (("k=[a,b],[c]",), "opens a bracket"),
        (('k="a,b',), "opens a bracket or a quote"),
        (("k=3.1,3.10",), "values 1 and 2 are the same"),
        (("k=1,2,1.0",), "values 1 and 3 are the same"),
        (("k=a", "k=b"), "gives 'k' twice"),
    ],
)
def test_an_ambiguous_sweep_is_refused(pairs, said):
    with pytest.raises(InputError, match=said):
        parse_sweeps(pairs)


def test_a_key_is_given_once_and_spelt_right():
    with pytest.raises(InputError, match=r"gives 'model' twice.*--sweep model=A,B"):
        parse_overrides(("model=a", "model=b"))
    with pytest.raises(InputError, match="both --set and --sweep"):
        sweeps.arms({"model": "a"}, {"model": ["b"]})
    for key in ("modle", "Model", "models"):
        with pytest.raises(InputError, match="Did you mean 'model'"):
            sweeps.check_keys("--set", [key], {"model", "temperature"})
    sweeps.check_keys("--set", ["model", "judge_model", "seed"], {"model", "temperature"})


def test_arms_are_every_combination_up_to_a_limit():
    assert sweeps.arms({"s": 0}, {"a": [1, 2], "b": "xy"}) == [
        {"s": 0, "a": a, "b": b} for a in (1, 2) for b in "xy"
    ]
    with pytest.raises(InputError, match="at most 1,000 experiments"):
        sweeps.arms({}, dict.fromkeys("abcdefghijkl", range(10)))


def test_a_folder_gives_its_eval_files_once_each(project, monkeypatch):
    wanted = ["e/a_eval.py", "e/b_eval.py", "e/deep/c_eval.py"]
    others = [
        "e/helper.py",
        "e/._a_eval.py",
        "e/.old/x_eval.py",
        "e/env/pyvenv.cfg",
        "e/env/lib/x_eval.py",
        "none/x.py",
    ]
    for name in (*wanted, *others):
        project.write(name, "")
    monkeypatch.chdir(project.root)

    assert targets.expand(["e", "./e/b_eval.py", "other.py:x"]) == [*wanted, "other.py:x"]
    with pytest.raises(InputError, match=r"no file named \*_eval.py in none"):
        targets.expand(["e", "none"])


def test_every_eval_of_every_file_runs_once_under_the_bounds_on_its_own_scores(project):
    project.write(
        "a_eval.py",
        declare("one") + declare("two", scores="[{'name': 'contains', 'scorer': lambda output: 1}]"),
    )
    project.write("b_eval.py", "from a_eval import one\n" + declare("three"))

    ran = project.run("run", ".", "--min-score", "contains=1", "--json")

    bounds = {one["name"]: one["plan"]["gates"]["min_scores"] for one in ran.json["experiments"]}
    assert list(bounds.items()) == [("one", {}), ("two", {"contains": 1}), ("three", {})]
    assert "one; three: --min-score does not apply" in ran.stderr


def test_a_fault_anywhere_starts_nothing(project):
    project.write("good.py", declare("good", config={"model": "a"}))
    project.write("twin.py", declare("good"))
    project.write("broken.py", "import not_installed")
    project.write("later.py", declare("later", dataset="'absent'"))
    refusals = {
        ("broken.py", "gone.py"): ["2 of 3 evals cannot run", "not_installed", "no file gone.py"],
        ("twin.py",): ["good.py and twin.py both declare an eval named 'good'"],
        ("--sweep", "modle=a,b"): ["Did you mean 'model'?"],
        ("--sweep", "model=a,b", "--baseline", "latest"): ["takes only `previous`"],
        ("later.py",): ["later: ", "absent"],
    }
    for arguments, words in refusals.items():
        told = project.run("run", "good.py", *arguments, code=2).stderr
        assert [word for word in words if word not in told] == [], told

    assert project.read_json("list") == []
    assert "No suite matches" in project.read("show", "suite_", code=2).stderr


def test_a_swept_secret_reaches_the_agent_and_is_neither_shown_nor_stored(project):
    keys = {
        "FIRST_API_KEY": "sk-made-up-1f8Qz7Lm2Xc9Vb4Nn6",
        "SECOND_API_KEY": "sk-made-up-7Hh3Jj5Kk8Pp2Ww4Rr",
    }
    project.write(
        "a.py",
        """
        import probe
        from evalfleet import Eval

        ev = Eval("a", data=[{"input": 1}], task=lambda x, case: probe.log(case.config["api_key"]), scores=[])
        """,
    )
    night = "run", "a.py", "--sweep", f"api_key={','.join(keys.values())}"

    refused, ran = project.run(*night, code=2), project.run(*night, env=keys)

    assert sorted(project.calls()) == sorted(keys.values())
    assert ("looks like a secret" in refused.stderr, "SECOND_API_KEY" in ran.stdout) == (True, True)
    stored = b"".join(file.read_bytes() for file in project.database.parent.glob("registry.db*"))
    assert "sk-made-up" not in refused.output + ran.output + stored.decode(errors="replace")
