"""Write docs/api.md from the docstrings of the public names. Run `python docs/generate_api.py`."""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from sklearn.externals._numpydoc.docscrape import NumpyDocString

PAGE = Path(__file__).with_name("api.md")
MODULES = ("anyknn", "anyknn.dask", "anyknn.bench")
# Listed, and not discovered, so that the page is the same for every version of scikit-learn.
SKLEARN_METHODS = ("get_params", "set_params", "score", "fit_transform", "get_feature_names_out")
ENTRY_SECTIONS = ("Parameters", "Attributes", "Returns", "Yields", "Raises")
HEADER = """# API reference

Generated from the docstrings by `python docs/generate_api.py`. A parameter or method that several classes
share is described at its first occurrence."""


def is_defined_in_anyknn(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "anyknn"


def get_sort_key(name: str) -> tuple[bool | str, ...]:
    """Order the main classes first, since they hold the shared descriptions, and functions last."""
    return name != "Index", not name.startswith("KNeighbors"), "Neighbors" not in name, name.islower(), name


def list_exports(module_name: str) -> Iterator[tuple[str, Any]]:
    """Yield each exported function and class with its qualified name, those of exported modules included."""
    module = import_module(module_name)
    for name in sorted(module.__all__, key=get_sort_key):
        value = getattr(module, name)
        yield from (
            list_exports(value.__name__) if inspect.ismodule(value) else [(f"{module_name}.{name}", value)]
        )


def list_members(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the public methods and properties that anyknn defines for a class."""
    for name, member in inspect.getmembers(value) if inspect.isclass(value) else ():
        function = member.fget if isinstance(member, property) else member
        if not name.startswith("_") and inspect.isroutine(function) and is_defined_in_anyknn(function):
            yield name, member if isinstance(member, property) else inspect.unwrap(member)


def parse_docstring(value: Any, owner: type = object) -> NumpyDocString:
    """Parse the docstring of `value`, or of the anyknn method that it overrides in `owner`."""
    inherited = (getattr(base, getattr(value, "__name__", ""), None) for base in owner.__mro__)
    candidates = value, *filter(is_defined_in_anyknn, inherited)
    return NumpyDocString(inspect.cleandoc(next((each.__doc__ for each in candidates if each.__doc__), "")))


def has_constructor(cls: type) -> bool:
    return inspect.isfunction(cls.__init__) or inspect.isfunction(cls.__new__)


def list_parameters(value: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(value).parameters.values()
    return [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]


def format_text(lines: list[str]) -> str:
    """Join lines, and escape Markdown's emphasis and HTML characters outside code spans."""
    text = " ".join(filter(None, map(str.strip, lines)))
    return re.sub(r"(`[^`]*`)|[*<]", lambda match: match[1] or f"\\{match[0]}", text)


def format_link(text: str, qualified_name: str) -> str:
    return f"[`{text}`](#{qualified_name.replace('.', '').lower()})"


def format_entry(entry: Any) -> str:
    name, _, type_name = entry.name.partition(" : ")
    type_name = format_text([entry.type or type_name])
    label = f"`{name}`" + (f" ({type_name})" if type_name else "") if name else type_name
    return f"{label}: {format_text(entry.desc)}" if entry.desc else label


class PageBuilder:
    """Formats the exports in order, and replaces repeated descriptions by links."""

    def __init__(self) -> None:
        self._first_owners: dict[Any, str] = {}

    def format_export(self, name: str, value: Any) -> Iterator[str]:
        yield f"### `{name}`"
        if not inspect.isclass(value) or has_constructor(value):
            yield f"`{value.__name__}{inspect.Signature(list_parameters(value))}`"
        yield from self._format_docstring(parse_docstring(value), name if inspect.isclass(value) else None)
        methods, properties, shared = [], [], {}
        for member_name, member in list_members(value):
            docstring = parse_docstring(member, value)
            if is_property := isinstance(member, property):
                blocks: tuple[str, ...] = (f"- `{member_name}`: {format_text(docstring['Summary'])}",)
            else:
                heading = f"#### `{member_name}{inspect.Signature(list_parameters(member))}`"
                blocks = (heading, *self._format_docstring(docstring, None))
            if (owner := self._first_owners.setdefault(blocks, name)) == name:
                (properties if is_property else methods).extend(blocks)
            else:
                shared.setdefault(owner, []).append(member_name)
        if properties:
            yield "Properties:\n\n" + "\n".join(properties)
        lines = list(format_shared_names(shared))
        inherited = [
            each for each in SKLEARN_METHODS if hasattr(value, each) and each not in dict(list_members(value))
        ]
        if inherited:
            lines.append(f"- From scikit-learn: {', '.join(f'`{each}`' for each in inherited)}.")
        if lines:
            yield "Shared members:\n\n" + "\n".join(lines)
        yield from methods

    def _format_docstring(self, docstring: NumpyDocString, class_name: str | None) -> Iterator[str]:
        yield format_text(docstring["Summary"] + docstring["Extended Summary"] + docstring["Notes"])
        lines = []
        for section in ENTRY_SECTIONS:
            entries, shared = [], {}
            for entry in docstring[section]:
                text = format_entry(entry)
                owner = class_name and self._first_owners.setdefault((section, text), class_name)
                if owner == class_name:
                    entries.append(f"- {text}")
                else:
                    shared.setdefault(owner, []).append(entry.name)
            entries += format_shared_names(shared)
            if len(entries) == 1:
                lines.append(f"- **{section}** {entries[0].removeprefix('- ')}")
            elif entries:
                lines += [f"- **{section}**", *(f"  {entry}" for entry in entries)]
        yield "\n".join(lines)
        if docstring["Examples"]:
            yield "\n".join(["```pycon", *docstring["Examples"], "```"])


def format_shared_names(names_by_owner: dict[str, list[str]]) -> Iterator[str]:
    for owner, names in names_by_owner.items():
        yield f"- {', '.join(f'`{name}`' for name in names)}: as in {format_link(owner, owner)}."


def build_page() -> str:
    exports = {module: list(list_exports(module)) for module in MODULES}
    contents = ["| Module | Names |", "|---|---|"]
    blocks, builder = [], PageBuilder()
    for module, values in exports.items():
        links = (format_link(name.removeprefix(f"{module}."), name) for name, _ in values)
        contents.append(f"| `{module}` | {', '.join(links)} |")
        blocks.append(f"## `{module}`")
        for name, value in values:
            blocks += builder.format_export(name, value)
    return "\n\n".join(filter(None, [HEADER, "\n".join(contents), *blocks])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build_page(), encoding="utf-8")
