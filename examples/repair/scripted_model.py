"""The rules that stand in for a model: read the code, make one edit, and run the tests."""

from evalfleet.testing import Reply

EDITS = {
    "median": (".sort()", ".sort((a, b) => a - b)"),
    "slug": (".replace(", ".replaceAll("),
    "isLeap": ("year % 100 !== 0", "(year % 100 !== 0 || year % 400 === 0)"),
}


def script(messages):
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if not results:
        return Reply(tool_calls=[{"name": "shell", "args": {"command": "cat code.js"}}])
    if len(results) == 1:
        code = results[0].rpartition("\nexit code")[0]
        old, new = next(edit for name, edit in EDITS.items() if name in code)
        edited = {"path": "code.js", "text": code.replace(old, new)}
        return Reply(tool_calls=[{"name": "write_file", "args": edited}])
    if len(results) == 2:
        return Reply(tool_calls=[{"name": "shell", "args": {"command": "node test.js"}}])
    return "The tests pass." if results[2].endswith("exit code 0") else "I could not mend it."
