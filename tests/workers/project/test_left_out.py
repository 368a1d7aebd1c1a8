"""However a trial looks for a left-out file, it does not go on as if there were none."""

AGENT = """
import contextlib, glob, os, pathlib, sqlite3, subprocess
from evalfleet import Eval

HERE = pathlib.Path(__file__).parent

def agent(code):
    with contextlib.suppress(OSError):
        exec(code)

e = Eval("e", data=[{{"id": code, "input": code}} for code in {}], task=agent, scores=[], files=["!few/b.md"])
"""
NAMED = {
    "os.listdir(HERE / 'few')": "few/a.md",
    "os.scandir(HERE / 'notes')": "notes/a.pdf",
    "list((HERE / 'notes').iterdir())": "notes/a.pdf",
    "list(os.walk(HERE / 'notes'))": "notes/a.pdf",
    "os.path.isdir(HERE / 'few')": "few/",
    "(HERE / 'few').exists()": "few/",
    "open(HERE / 'many/99.txt')": "many/",
    "glob.glob(f'{HERE}/many/99.*')": "many/",
    "sqlite3.connect(HERE / 'notes/a.pdf')": "notes/a.pdf",
    "sqlite3.dbapi2.connect(f'file:{HERE}/few/a.md?mode=ro', uri=True)": "few/a.md",
    "subprocess.run(['cat', HERE / 'notes/a.pdf'])": "notes/a.pdf",
    "subprocess.run('wc --files0-from=a.pdf', shell=True, cwd=HERE / 'notes')": "notes/a.pdf",
    "sqlite3.connect(HERE / 'new.db'), os.system(f'touch {HERE}/made/b.pdf')": None,
    "os.path.isdir(HERE / 'out') or os.makedirs(HERE / 'out')": None,
    "(HERE / 'cache/new').exists() or os.makedirs(HERE / 'cache/new')": None,
    "glob.glob(f'{HERE}/notes/*.md'), os.listdir(HERE / 'whole'), open(HERE / 'never.txt')": None,
    "open(HERE / 'few/b.md')": None,
}


def test_a_listing_a_test_a_database_a_program_and_a_file_past_those_recorded_fail_the_trial(project):
    project.write(".git/HEAD", "")
    project.write(".gitignore", "few/\nmany/\ncache/\nout/\n*.pdf")
    crowd = [f"{folder}/{number}.txt" for folder in ("many", "cache") for number in range(250)]
    others = ["made/a.md", "made/b.pdf", *crowd]
    for name in ("few/a.md", "few/b.md", "notes/a.pdf", "notes/a.md", "whole/a.md", "out/old.txt", *others):
        project.write(name, "")
    project.write("e.py", AGENT.format(list(NAMED)))
    project.run("run", "e.py", "--max-errors", "100%", "--no-early-abort")

    errors = {code: result["error"] for code, result in project.results().items()}
    assert {code: error and error.split()[5][:-1] for code, error in errors.items()} == NAMED
