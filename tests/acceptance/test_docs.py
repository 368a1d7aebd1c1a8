"""The examples in the manual work as written."""

import re

import pytest

from tests.support import CHECKOUT

BLOCK = re.compile(r"(?:^`(?P<file>[\w.]+)`:\n\n)?^```(?P<language>\w*)\n(?P<text>.*?)^```$", re.M | re.S)


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/writing-an-eval.md", "docs/agents.md", "docs/own-harness.md", "docs/datasets.md"],
)
def test_a_page_can_be_followed(project, page):
    """Saves each block that a file name introduces, and runs the commands that need no clone or fleet."""
    for block in BLOCK.finditer((CHECKOUT / page).read_text(encoding="utf-8")):
        if block["file"]:
            project.write(block["file"], block["text"])
        elif block["text"].startswith(("evalfleet ", "python ")):
            project.run("-e", "-c", block["text"], program="sh")
        else:
            assert block["language"] != "python", f"No file name introduces this example:\n{block['text']}"

    values = [stats["value"] for run in project.json("list") for stats in run["summary"]["stats"].values()]
    assert set(values) == {1}
