"""The examples in the manual work as written."""

import re
import shlex

import pytest

from tests.support import CHECKOUT

FOLLOWED = ("writing-an-eval", "agents", "environments", "stubs", "own-harness", "datasets", "context")
BLOCK = re.compile(r"(?:^`(?P<file>[\w.]+)`:\n\n)?^```(?P<language>\w*)\n(?P<text>.*?)^```$", re.M | re.S)
ONLY_READS = re.compile(r"evalfleet (trace|list|export) [\w =-]*(#.*)?")


@pytest.mark.parametrize(
    "page",
    [
        pytest.param("README.md", marks=pytest.mark.framework),
        *(pytest.param(f"docs/how-to/{name}.md", marks=pytest.mark.drill) for name in FOLLOWED),
    ],
)
def test_a_page_can_be_followed(project, page):
    """Saves each block that a file name introduces, and runs the commands that need no clone or fleet."""
    for block in BLOCK.finditer((CHECKOUT / page).read_text(encoding="utf-8")):
        if block["file"]:
            project.write(block["file"], block["text"])
        elif block["text"].startswith(("evalfleet ", "python ")):
            for line in block["text"].splitlines():
                if ONLY_READS.fullmatch(line):
                    project.read(*shlex.split(line, comments=True)[1:])
                else:
                    project.run("-e", "-c", line, program="sh")
        else:
            assert block["language"] != "python", f"No file name introduces this example:\n{block['text']}"

    values = [
        stats["value"] for run in project.read_json("list") for stats in run["summary"]["stats"].values()
    ]
    assert set(values) == {1}


def test_the_readmes_first_example_is_the_unedited_agent_with_its_short_eval():
    shown = {b["file"]: b["text"] for b in BLOCK.finditer((CHECKOUT / "README.md").read_text()) if b["file"]}

    assert shown == {
        file.name: file.read_text() for file in (CHECKOUT / "examples/openai_agents_mcp").glob("*.py")
    }
    assert "evalfleet" not in shown["support_agent.py"] + shown["crm_server.py"]
    assert len(shown["refund_eval.py"].splitlines()) < 15


def test_the_index_leads_to_every_page_and_no_link_is_broken():
    pages = [CHECKOUT / "README.md", *CHECKOUT.glob("C*.md"), *(CHECKOUT / "docs").rglob("*.md")]
    links = {
        page: {
            (page.parent / target).resolve()
            for target in re.findall(r"\]\((?!https?:)([^)#\s]+)", page.read_text(encoding="utf-8"))
        }
        for page in pages
    }
    assert {target for targets in links.values() for target in targets if not target.exists()} == set()
    assert set(pages[1:]) - links[pages[0]] - links[CHECKOUT / "docs/README.md"] == set()


def test_the_architecture_names_real_definitions_in_twenty_files_up_to_a_stored_result():
    page = (CHECKOUT / "docs/reference/architecture.md").read_text(encoding="utf-8")
    life = page[page.index("### 1. Start") : page.index("### 6. Finalize")]
    rows = re.findall(r"^\| \[.*?\]\(\.\./\.\./(.*?)\) \| (.*?) \|", life, re.M)

    assert 0 < len(rows) <= 20
    for file, names in rows:
        defined = re.findall(r"(?:def|class) (\w+)", (CHECKOUT / file).read_text(encoding="utf-8"))
        assert set(re.findall(r"\w+", names)) <= set(defined), file
