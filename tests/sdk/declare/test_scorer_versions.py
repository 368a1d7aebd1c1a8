"""A scorer's version follows its code, and every score cites it."""

import importlib
import importlib.util
import itertools
import sys
import textwrap

import pytest

from evalfleet import scorers
from evalfleet._declare.fingerprint import spec_of, standing
from evalfleet._declare.scorer import Scorer

EVAL = """
    from evalfleet import Eval, scorers

    def short(output):
        return len(output) < {limit}

    Eval("echo", data=[dict(input="hello", expected="hello")], task=str, scores=[short, scorers.exact_match]).run()
"""


def test_only_the_edited_scorer_gets_a_new_version(project):
    def versions(limit):
        project.write("echo.py", EVAL.format(limit=limit))
        project.python("echo.py")
        [result] = project.export()
        return {name: detail["scorer_version"] for name, detail in result["score_details"].items()}

    assert versions(limit=9) == {"short": 1, "exact_match": 1}
    assert versions(limit=3) == {"short": 2, "exact_match": 1}


PROJECT = {
    "rules.py": """
        import re
        SPACES = re.compile(" +")
        SYNONYMS = {"colour": "color"}

        def tidy(text):
            return SPACES.sub(" ", text).strip()

        def unused(text):
            return text.upper()

        class Grader:
            def grade(self, text):
                return len(text) < 80
    """,
    "checks/late.py": "def is_late(text):\n    return 'late' in text\n",
    "evals.py": """
        import json, os, pathlib, types
        import rules
        from rules import Grader, tidy

        BANNED = ["sorry"]
        WEIGHTS = types.MappingProxyType({"tone": {"polite": [0.5]}})
        ALLOWED = {"yes", "no"}
        LOADED = json.loads('["from a file"]')
        EXTENSIBLE = ["rude"]
        SETTINGS = {"key": os.environ["JUDGE_API_KEY"], "folder": str(pathlib.Path(__file__).parent / "data")}
        SENT, CACHE = [], {}
        grader = Grader()

        def send(message):
            SENT.append(message)

        def ban(word):
            EXTENSIBLE.append(word)

        def a_list(output): return not any(word in output for word in BANNED)
        def a_dict(output): return WEIGHTS["tone"]["polite"][0]
        def a_set(output): return output in ALLOWED
        def loaded(output): return output in LOADED
        def extensible(output): return output not in EXTENSIBLE
        def imported(output): return tidy(output) == output
        def by_module(output): return rules.SYNONYMS.get(output) is None
        def an_object(output): return grader.grade(output)
        def configured(output): return bool(SETTINGS)
        def sent(output): return not SENT
        def caching(output): return CACHE.setdefault(output, 1)

        def imports_late(output):
            from checks.late import is_late
            return is_late(output)

        SCORERS = [a_list, a_dict, a_set, loaded, extensible, imported, by_module, an_object, configured]
        SCORERS += [sent, caching, imports_late]
    """,
}


@pytest.fixture
def digests_in(tmp_path, monkeypatch):
    folders = (tmp_path / str(number) for number in itertools.count())

    def digests_in(old="", new="", after=lambda module: None):
        folder = next(folders)
        (folder / "checks").mkdir(parents=True)
        for name, text in PROJECT.items():
            (folder / name).write_text(textwrap.dedent(text).replace(old, new))
        with monkeypatch.context() as patched:
            patched.setenv("JUDGE_API_KEY", f"a key for {folder.name}")
            patched.syspath_prepend(folder)
            try:
                after(module := importlib.import_module("evals"))
                return {fn.__name__: Scorer(fn).spec()["digest"] for fn in module.SCORERS}
            finally:
                for name in ("evals", "rules", "checks", "checks.late"):
                    sys.modules.pop(name, None)

    return digests_in


def test_a_version_covers_the_data_and_the_helpers_that_a_scorer_reads(digests_in):
    before = digests_in()
    for old, new, changed in [
        ("text.upper()", "text.lower()", set()),
        ('"sorry"', '"zzz"', {"a_list"}),
        ("[0.5]", "[0.6]", {"a_dict"}),
        ('{"yes", "no"}', '{"no", "yes"}', set()),
        ('"yes"', '"aye"', {"a_set"}),
        ("from a file", "edited", {"loaded"}),
        ('"rude"', '"curt"', {"extensible"}),
        (".strip()", ".rstrip()", {"imported"}),
        ('" +"', '" *"', {"imported"}),
        ('"color"', '"hue"', {"by_module"}),
        ("< 80", "< 90", {"an_object"}),
        ("'late' in", "'early' in", {"imports_late"}),
    ]:
        after = digests_in(old, new)
        assert {name for name in before if before[name] != after[name]} == changed, new


def test_what_trials_change_is_no_part_of_a_version(digests_in):
    def run_a_trial(module):
        module.send("hello")
        for scorer in module.SCORERS:
            scorer("hello")

    assert digests_in(after=run_a_trial) == digests_in()


def test_only_an_upgrade_of_code_that_a_scorer_runs_outdates_it():
    def own(output):
        return bool(output)

    def wrapping(output, expected):
        return scorers.exact_match(output=output, expected=expected)

    for fn, after_an_upgrade in [(own, "same"), (wrapping, "outdated"), (scorers.exact_match, "outdated")]:
        spec = Scorer(fn).spec()
        released = {"name": "one", "digest": "other", "source_digest": spec["source_digest"]}
        assert standing(spec | {"digest": "with other parameters"}, fn) == "same"
        assert standing(spec | {"source_digest": "other"}, fn) == "different"
        assert standing(released, fn) == after_an_upgrade
        assert standing(released | {"digest": spec["digest"]}, fn) == "same"


@pytest.mark.parametrize(
    ("body", "follows"),
    [
        ("RUBRIC.read_text()", True),
        ('Path(__file__).with_name("rubric.txt").open().read()', True),
        ('path = os.path.join(os.path.dirname(__file__), "rubric.txt"); open(path, "rb")', True),
        ('open("rubric.txt", encoding="utf-8")', True),
        ("helper()", True),
        ('open(RUBRIC, mode="a")', False),
        ("RUBRIC.write_text(helper())", False),
        ('helper()\ndef agent(input): open("rubric.txt", "a")', False),
        ('helper(); os.replace("new.txt", RUBRIC)', False),
        ('(case.workdir / "rubric.txt").read_text()', False),
        ('(RUBRIC.parent / f"{case.id}.txt").read_text()', True),
        ('name = case.id + ".txt"; open(os.path.join(os.path.dirname(__file__), name))', True),
        ('RUBRIC.with_name(f"rub{case.id}").read_text()', True),
        ('(RUBRIC.parent / f"{case.id}.md").read_text()', False),
        ("(RUBRIC.parent / output).read_text()", False),
        ('open(f"{case.id}.txt")', False),
        ('helper()\ndef agent(input): open(RUBRIC.parent / f"{input}.txt", "w")', False),
    ],
)
def test_a_version_follows_a_file_that_the_scorer_only_reads(tmp_path, monkeypatch, body, follows):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "graded.py").write_text(
        'import os\nfrom pathlib import Path\nRUBRIC = Path(__file__).parent / "rubric.txt"\n'
        f"def helper(path=RUBRIC):\n    return path.read_text()\ndef score(output, case):\n    {body}\n"
    )
    spec = importlib.util.spec_from_file_location("graded", file)
    monkeypatch.setitem(sys.modules, "graded", graded := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(graded)
    digests = []
    for rubric in ("strict", "strict", "lax"):
        (tmp_path / "rubric.txt").write_text(rubric)
        digests.append(spec_of("score", graded.score)["digest"])
    assert (digests[0] == digests[1], digests[1] != digests[2]) == (True, follows)
