"""The examples in the manual work as written."""

import re

import pytest

from tests.support import CHECKOUT
from tests.support.manual import BLOCK, follow

FOLLOWED = ("writing-an-eval", "agents", "environments", "side-effects", "own-harness", "datasets")


@pytest.mark.parametrize(
    "page",
    [
        pytest.param("README.md", marks=pytest.mark.framework),
        *(pytest.param(f"docs/how-to/{name}.md", marks=pytest.mark.drill) for name in FOLLOWED),
    ],
)
def test_a_page_can_be_followed(project, page):
    follow(project, (CHECKOUT / page).read_text(encoding="utf-8"))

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


def test_the_index_leads_to_every_page_and_every_link_to_its_heading():
    def prose(page):
        return BLOCK.sub("", page.read_text(encoding="utf-8"))

    manual = set((CHECKOUT / "docs").rglob("*.md"))
    links = {
        (page, (page.parent / target).resolve() if target else page, anchor)
        for page in (*CHECKOUT.glob("*.md"), *manual)
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page))
    }

    def anchors(page):
        headings = re.findall(r"^#+ (.*)", prose(page), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    assert {link for link in links if not link[1].exists()} == set()
    assert {link for link in links if link[2] and link[2] not in anchors(link[1])} == set()
    index = CHECKOUT / "docs/README.md"
    assert manual - {target for page, target, _ in links if page == index} == {index}


def test_the_architecture_names_real_definitions_in_twenty_files_up_to_a_stored_result():
    page = (CHECKOUT / "docs/reference/architecture.md").read_text(encoding="utf-8")
    life = page[page.index("### 1. Start") : page.index("### 6. Finalize")]
    rows = re.findall(r"^\| \[.*?\]\(\.\./\.\./(.*?)\) \| (.*?) \|", life, re.M)

    assert 0 < len(rows) <= 20
    for file, names in rows:
        defined = re.findall(r"(?:def|class) (\w+)", (CHECKOUT / file).read_text(encoding="utf-8"))
        assert set(re.findall(r"\w+", names)) <= set(defined), file
