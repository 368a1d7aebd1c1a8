"""The user's source: the modules that are loaded, and those that they import only when a function runs."""

import ast
import functools
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from evalfleet._boundary.origin import is_users
from evalfleet._tools.holds import branches, definitions

_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*\)|[\w., ]+)", re.MULTILINE)
_USES_MCP = re.compile(r"^[ \t]*(?:from|import)[ \t][^\n#]*mcp|^[ \t]+MCP\w+,", re.MULTILINE | re.IGNORECASE)
_MAKES_TOOLS = re.compile(
    r"Toolkit|load_tools|[Tt]ool[\w.]*\([^()]*name(_override)?=\s*(?![\"'])\S|\.__name__ = "
)


class Project:
    """The text of the user's modules, read when it is first needed."""

    @functools.cached_property
    def _sources(self) -> dict[Path, tuple[str, str]]:
        """Each file's module and text."""
        pending = [
            (name, Path(file))
            for name, module in list(sys.modules.items())
            if type(module) is ModuleType and (file := vars(module).get("__file__")) and is_users(name, file)
        ][::-1]
        folders = [Path(entry) for entry in sys.path if is_users("", f"{Path(entry).absolute()}/")]
        sources: dict[Path, tuple[str, str]] = {}
        tried = set(sys.modules)
        while pending:
            module, file = pending.pop()
            if file.suffix != ".py" or not file.is_file() or file.resolve() in sources:
                continue
            text = file.read_text(encoding="utf-8-sig", errors="replace")
            sources[file.resolve()] = module, text
            for name in set(_imported(module, file, text)) - tried:
                tried.add(name)
                stems = [folder.joinpath(*name.split(".")) for folder in folders]
                files = [each for stem in stems for each in (stem / "__init__.py", stem.with_suffix(".py"))]
                pending[:0] = [
                    (name, each) for each in files if each.is_file() and is_users(name, str(each))
                ][:1]
        return sources

    def functions_named(self, name: str) -> list[str]:
        """Return the import paths of the functions and methods that have this name."""
        paths = []
        for module, text in self._sources.values():
            with suppress(SyntaxError, ValueError):
                tree = ast.parse(text).body if f"def {name}" in text else []
                paths += [f"{module}.{found}" for found in _defined_in(tree, name)]
        if not _main_has_a_file() and callable(vars(sys.modules["__main__"]).get(name)):
            paths.append(f"__main__.{name}")
        return list(dict.fromkeys(paths))

    def function_names(self) -> list[str]:
        return [name for _, text in self._sources.values() for name in re.findall(r"def (\w+)", text)]

    def is_loaded(self, path: str) -> bool:
        """Say whether the module that defines the function at this path has been imported."""
        modules = [module for module, _ in self._sources.values() if path.startswith(f"{module}.")]
        return max(modules, key=len, default="__main__") in sys.modules

    def uses_mcp(self) -> bool:
        return "mcp" in sys.modules or any(_USES_MCP.search(text) for _, text in self._sources.values())

    def may_yet_have_tool(self, name: str) -> bool:
        """Say whether a tool of this name could turn up in a trial: from a factory, a toolkit or an MCP server."""
        word = re.escape(name)
        # A file that declares an eval names the tool in its stubs and scorers, which is no sign of one.
        defines = re.compile(
            rf"""def {word}\b|(name\w*["']?(: str)?\s*[:=]=?|tool\(|case|==)\s*["']{word}["']"""
            rf"""|["']{word}["']\s*:(?s:.*)["']{word}["']\s*:"""
        )
        for _, text in self._sources.values():
            named = defines.search(text) if "evalfleet" in text else re.search(rf"\b{word}\b", text)
            if named or _MAKES_TOOLS.search(text):
                return True
        return self.uses_mcp() or not _main_has_a_file()


def _main_has_a_file() -> bool:
    """Say whether the main module's text can be read, which a notebook's cannot."""
    return hasattr(sys.modules["__main__"], "__file__")


def _imported(module: str, file: Path, text: str) -> Iterator[str]:
    package = module.split(".")[: None if file.name == "__init__.py" else -1]
    for source, listed in _IMPORT.findall(text):
        dots = len(source) - len(source.lstrip("."))
        base = [*(package[: len(package) - dots + 1] if dots else ()), *source.split(".")]
        for name in ("", *(part.split()[0] for part in listed.strip("()").split(",") if part.strip())):
            if found := ".".join(filter(None, (*base, *name.split(".")))):
                yield found


def _defined_in(statements: list[Any], name: str) -> Iterator[str]:
    for statement in statements:
        yield from definitions(statement, {name})
        for branch in branches(statement):
            yield from _defined_in(branch, name)
