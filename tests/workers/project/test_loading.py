import subprocess
import sys
from pathlib import Path

import pytest

from evalfleet_core.base.errors import InputError
from evalfleet_workers.project.left_out import left_out_hint
from evalfleet_workers.project.loading import load_eval, split_target

HEAD = "from evalfleet import Eval\ndef agent(input): return input\n"


def declare(variable, name):
    return f"{variable} = Eval({name!r}, data=[{{'input': 1}}], task=agent)\n"


ONE = HEAD + declare("it", "orders")


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def load(files, name=None, left_out=()):
        write(tmp_path, files)
        return load_eval(tmp_path / next(iter(files)), name, tmp_path, left_out)

    yield load
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in repr(getattr(module, "__spec__", None)):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("target", "file", "name"),
    [("e.py", "e.py", None), ("e.py:", "e.py", None), ("a:b/e.py:x:y", "a:b/e.py", "x:y")],
)
def test_split_target(target, file, name):
    assert split_target(target) == (Path(file), name)


def test_an_eval_is_chosen_by_name_or_variable(load):
    source = (
        ONE + declare("other", "refunds") + "again = it\n" + declare("_", "listed") + "many, _ = [_], 0\n"
    )
    files = {"e.py": source + "if __name__ == '__main__': raise SystemExit\n"}
    chosen = [load(files, name).name for name in ("orders", "again", "other", "listed")]
    assert chosen == ["orders", "orders", "refunds", "listed"]
    with pytest.raises(InputError, match=r"'orders', 'refunds', 'listed'\. Choose one with e\.py:NAME"):
        load(files)
    with pytest.raises(InputError, match="no eval named 'typo'"):
        load(files, "typo")


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("x = 1\n", ["declares no Eval"]),
        ("x = 1\ndef broken(:\n", ["line 2", "def broken(:", "SyntaxError"]),
        ("x = 1\nimport not_installed\n", ["line 2", "import not_installed", "ModuleNotFoundError"]),
        ("import sys\nsys.exit(0)\n", ["line 2", "sys.exit(0)", "__main__"]),
        (ONE + declare("twin", "orders"), ["Give each its own name"]),
    ],
)
def test_bad_files_get_one_message_without_our_frames(load, source, said):
    with pytest.raises(InputError) as raised:
        load({"e.py": source}, "it")
    message = str(raised.value)
    assert [text for text in said if text not in message] == []
    assert "importlib" not in message
    assert "sdk/evalfleet" not in message


def test_what_is_not_a_python_file_is_refused(tmp_path):
    write(tmp_path, {"cases.jsonl": ""})
    for name, said in {"gone.py": "no file", "cases.jsonl": "not a .py file", ".": "is a folder"}.items():
        with pytest.raises(InputError, match=said):
            load_eval(tmp_path / name, None, tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {
            "evals/e.py": "import beside, at_root, in_src",
            "evals/beside.py": "",
            "at_root.py": "",
            "src/in_src.py": "",
        },
        {"src/shop/qa/e.py": "from ..a import x", "src/shop/a.py": "x = 1"},
        {"app/shop/e.py": "from . import x; import shop", "app/shop/__init__.py": "x = 1"},
        {"e.py": "from .a import x", "a.py": "x = 1"},
        {"evals/shop.py": "from shop import x", "src/shop/__init__.py": "x = 1"},
        {"colorsys.py": "from colorsys import rgb_to_hls"},
    ],
)
def test_the_file_can_import_its_project(load, files):
    first = next(iter(files))
    assert load({**files, first: f"{files[first]}\n{ONE}"}).name == "orders"


def test_a_spawned_process_can_unpickle_functions_from_files_of_any_name(tmp_path):
    names = ["eval.py", "my-eval.py", "json.py", "v1.2.py", "pkg/e.py"]
    write(
        tmp_path,
        {**dict.fromkeys(names, ONE), "pkg/__init__.py": "", "relative.py": "from . import pkg\n" + ONE},
    )
    script = """
import multiprocessing, pathlib, sys
from evalfleet_workers.project.loading import load_eval
root = pathlib.Path(sys.argv[1])
tasks = [load_eval(root / name, None, root).task for name in sys.argv[2:]]
with multiprocessing.get_context("spawn").Pool(1) as pool:
    assert pool.apply(eval, ["__import__('json').dumps(1)"]) == "1"
    print([pool.apply_async(task, [7]).get(20) for task in tasks])
"""
    command = [sys.executable, "-c", script, tmp_path, *names, "relative.py"]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout.strip() == str([7] * 6)


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("import local", "src/local.py"),
        ("import generated.api", "generated/"),
        ("from pkg import private", "pkg/private.py"),
        ("open('big.csv')", "evals/big.csv"),
        ("open(__file__.replace('e.py', 'generated/a/b.txt'))", "generated/"),
        ("try: open('big.csv')\nexcept OSError: raise RuntimeError('no data')", "evals/big.csv"),
    ],
)
def test_an_error_about_a_left_out_file_names_files(load, source, named):
    left_out = ["src/local.py", "generated/", "pkg/private.py", "evals/big.csv"]
    with pytest.raises(InputError, match=rf"{named} was left out.*files="):
        load({"e.py": source, "pkg/__init__.py": ""}, left_out=left_out)


def test_other_errors_get_no_hint(tmp_path):
    left_out = ["a/big.csv", f"{tmp_path.name}/"]
    for path in ("other.csv", "b/big.csv", tmp_path / "other.csv"):
        assert left_out_hint(FileNotFoundError(2, "No such file", str(path)), left_out) == ""
    assert left_out_hint(ValueError("big.csv"), left_out) == ""
