"""Turning a grid of text cells into rows, and reading the cells that hold more than text."""

import ast
import re
import warnings
from collections import Counter

from evalfleet_core.base.checks import quote
from evalfleet_orchestrator.cases.columns import candidates, stand_ins
from evalfleet_orchestrator.cases.headers import Grid, Header, column_name, filled
from evalfleet_orchestrator.cases.json_files import parse
from evalfleet_orchestrator.cases.naming import Naming
from evalfleet_orchestrator.cases.reading import Rows, TableRow, Unreadable

_MAX_LITERAL_CHARS = 100_000


def table_rows(header: Header, below: Grid, naming: Naming) -> Rows:
    names = [column_name(cell) for cell in header.cells]
    [(commonest, count)] = Counter(filled(names)).most_common(1)
    if count > 1:
        raise Unreadable(header.number, f"two columns are named {quote(commonest)}. Rename one")
    tags, ids = (candidates(key, names, naming) for key in ("tags", "id"))
    # For each column that holds JSON, what else its cells could be made to be.
    as_json = {
        **dict.fromkeys(naming.roots(names).values(), "or name the whole column"),
        **dict.fromkeys(candidates("metadata", names, naming), f"or use {naming.advice(metadata=None)}"),
        **{
            name: "or take (json) off the column's name"
            for name, cell in zip(names, header.cells, strict=True)
            if name != cell.strip()
        },
    }
    texts = frozenset(names) - as_json.keys()
    # These are present in every row, so that an empty `id` does not hand its place to `name`.
    filling = [column for key in ("input", "expected") for column in candidates(key, names, naming)]
    absent = dict.fromkeys([*tags, *ids, *filling])
    standing = stand_ins(names, naming)[:1] if not candidates("expected", names, naming) else []
    for number, cells in below:
        if not filled(cells) or (header.number and cells == header.cells and len(cells) > 1):
            continue
        row = TableRow(absent)
        for index, cell in enumerate(cells):
            if not cell:
                continue
            name = (names[index] if index < len(names) else "") or f"column {index + 1}"
            if name in as_json:
                row[name] = _json(cell, name, number, as_json[name])
            elif name in tags and cell.lstrip().startswith("["):
                row[name] = _json(cell, name, number, f"or use {naming.advice(tags=None)}")
            elif name in tags:
                row[name] = [tag.strip() for tag in filled(re.split(r"[,;\n]", cell))]
            elif name in ids:
                row[name] = cell.strip() or None
            else:
                row[name] = cell
        row.texts, row.empty = texts, [name for name in standing if name not in row]
        row.update(dict.fromkeys(row.empty))
        yield number, row


def _json(cell: str, name: str, number: int, otherwise: str) -> object:
    text = cell.strip()
    try:
        # A spreadsheet puts `true` and `false` in capitals.
        return parse(cell.lower() if cell in ("TRUE", "FALSE") else text or "null", number, advise=False)
    except Unreadable as fault:
        if "'" in text and len(text) <= _MAX_LITERAL_CHARS and (value := _literal(text)) is not None:
            return value
        cause = f"in {quote(cell)}, under {quote(name)}: {fault}. Write the cell as JSON, {otherwise}"
        raise Unreadable(number, cause) from None


def _literal(text: str) -> object:
    """Read a list or a dict as Python prints it, which is how pandas and the csv module save one."""
    try:
        with warnings.catch_warnings(action="error"):
            tree = ast.parse(text, mode="eval")
        value = ast.literal_eval(tree)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
    # NumPy prints ['a' 'b'], which Python would read as ['ab'].
    return value if isinstance(value, dict | list) and not re.search(r"['\"]\s+['\"]", text) else None
