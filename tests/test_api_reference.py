"""Every public name is documented, the docstring examples run, and docs/api.md is current."""

import doctest
import inspect
import re

import pytest

from docs import generate_api

pytest.importorskip("anyknn.dask")
EXPORTS = dict(export for module in generate_api.MODULES for export in generate_api.list_exports(module))


def find_gaps(value, owner=object):
    docstring = generate_api.parse_docstring(value, owner)
    gaps = [] if any(docstring["Summary"]) else ["no summary"]
    is_class = inspect.isclass(value)
    if isinstance(value, property) or (is_class and not generate_api.has_constructor(value)):
        return gaps
    documented = {name for entry in docstring["Parameters"] for name in re.findall(r"\w+", entry.name)}
    expected = {parameter.name for parameter in generate_api.list_parameters(value)}
    # The fields of a result are documented as attributes.
    fields = {name for entry in docstring["Attributes"] for name in re.findall(r"\w+", entry.name)}
    gaps += [f"{name} is not documented" for name in sorted(expected - (documented or fields))]
    gaps += [f"{name} is not a parameter" for name in sorted(documented - expected)]
    returns_value = not is_class and inspect.signature(value).return_annotation is not None
    if returns_value and not (docstring["Returns"] or docstring["Yields"]):
        gaps.append("no Returns section")
    return gaps


@pytest.mark.parametrize("name", EXPORTS)
def test_parameters_and_return_values_are_documented(name):
    value = EXPORTS[name]
    gaps = {name: find_gaps(value)}
    gaps |= {
        member_name: find_gaps(member, value) for member_name, member in generate_api.list_members(value)
    }
    assert {key: found for key, found in gaps.items() if found} == {}


def test_gaps_are_detected():
    def scale(rows, factor) -> float:
        """Scale rows.

        Parameters
        ----------
        rows, offset : float
        """

    assert find_gaps(scale) == ["factor is not documented", "offset is not a parameter", "no Returns section"]


def list_examples():
    members = (member for value in EXPORTS.values() for member in generate_api.list_members(value))
    docstrings = {value.__doc__ or "": name for name, value in [*members, *EXPORTS.items()]}
    return [pytest.param(text, id=name) for text, name in docstrings.items() if ">>>" in text]


@pytest.mark.parametrize("docstring", list_examples())
def test_docstring_examples_run(docstring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(docstring, {}, "example", None, 0)
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0


def test_the_page_is_current():
    page = generate_api.PAGE.read_text(encoding="utf-8")
    assert page == generate_api.build_page(), "run python docs/generate_api.py"
