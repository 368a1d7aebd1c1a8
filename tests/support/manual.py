"""Following a page of the manual as its reader would."""

import re
import shlex

BLOCK = re.compile(r"(?:^`(?P<file>[\w.]+)`:\n\n)?^```(?P<language>\w*)\n(?P<text>.*?)^```$", re.M | re.S)
_ONLY_READS = ("trace", "list", "export", "show", "compare", "status")
_NEEDS_A_SHELL = re.compile(r"[$|<>;*]")


def follow(project, text, commands=("evalfleet ", "python ")):
    """Save each block that a file name introduces, and type each block that starts like one of `commands`.

    A command must exit with 0, or as its comment `# exits N` says. Each line of a `text` block must be in what
    the last typed block printed, where `...` stands for anything and spaces do not count.
    """
    printed = ""
    for block in BLOCK.finditer(text):
        if block["file"]:
            project.write(block["file"], block["text"])
        elif block["text"].startswith(commands):
            printed = "".join(_type(project, line) for line in block["text"].splitlines())
        elif block["language"] == "text":
            for line in block["text"].splitlines():
                pattern = ".*".join(re.escape("".join(part.split())) for part in line.split("..."))
                assert re.search(pattern, re.sub(r"[^\S\n]", "", printed)), f"{line!r} is not in:\n{printed}"
        else:
            assert block["language"] != "python", f"No file name introduces this example:\n{block['text']}"


def _type(project, line):
    """Run a line of shell, and give its output. A plain `evalfleet` command is spared its imports."""
    program, *args = shlex.split(line, comments=True)
    code = int(stated[1]) if (stated := re.search(r"# exits (\d)", line)) else 0
    if program in ("export", "."):
        variables = project.run("-ec", f"{line}\nenv -0", program="sh").stdout.split("\0")[:-1]
        project.env |= dict(variable.split("=", 1) for variable in variables)
        return ""
    if args[-1] == "&":
        project.start(*args[:-1], **({} if program == "evalfleet" else {"program": program}))
        return ""
    if program != "evalfleet" or _NEEDS_A_SHELL.search(line.partition("#")[0]):
        return project.run("-ec", line, program="sh", code=code).output
    return (project.read if args[0] in _ONLY_READS else project.run)(*args, code=code).output
