"""Shift-Tab is a manual: each public name documents its parameters and its result, and has an example that runs.

Docstrings are in numpydoc style. An example is a doctest that starts in an empty folder, with only `wb` defined.
"""

import doctest
import enum
import inspect
import re

import pytest

import workbench as wb
import workbench_widgets
from workbench import store
from workbench.runs.saved import SavedRun


def names_in(module, prefix=""):
    return {prefix + name: getattr(module, name) for name in module.__all__ if callable(getattr(module, name))}


def methods_of(*kinds):
    members = ((kind, name, value) for kind in kinds for name, value in vars(kind).items() if inspect.isfunction(value))
    return {f"{kind.__name__}.{name}": value for kind, name, value in members if not name.startswith("_")}


PANELS = names_in(workbench_widgets)
NAMES = names_in(store, "store.") | names_in(wb.views, "views.") | names_in(wb) | PANELS
NAMES |= methods_of(store.WorkbenchAccessor, wb.Run, SavedRun, wb.PrecomputeContext, wb.Generation)
NAMES |= {"Edit.to_json": wb.Edit.to_json, "Edit.from_json": wb.Edit.from_json}
del NAMES["store.StoreError"]  # users catch it, and never call it
# A value with two names is tested under the shorter.
WITH_EXAMPLES = {name: value for value, name in {value: name for name, value in NAMES.items()}.items()}
# These classes show their use in one example of their own.
PUBLIC = WITH_EXAMPLES | methods_of(store.StoreWriter, wb.views.Visualizer, *PANELS.values())


def sections_of(value):
    """The text under each heading, and under "" what comes before the first. An inherited docstring does not count."""
    parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.cleandoc(value.__doc__ or ""), flags=re.MULTILINE)
    return dict(zip(["", *parts[1::2]], parts[::2], strict=True))


def entries_of(section):
    """The names that have a description indented below them. Several may share one, as in `top_k, threshold`."""
    heads = re.findall(r"^(\S[^:\n]*).*\n    \S", section, flags=re.MULTILINE)
    return [name.strip(" *") for head in heads for name in head.split(",")]


@pytest.mark.parametrize("name", PUBLIC)
def test_parameters_and_result_are_documented(name):
    value = PUBLIC[name]
    sections = sections_of(value)
    assert sections[""].partition("\n")[0].endswith("."), "The first line is not a whole sentence."
    if isinstance(value, enum.EnumType):  # its members are used, and it is not called
        return
    signature = inspect.signature(value)
    parameters = [each for each in signature.parameters if each != "self" and not each.startswith("_")]
    if "Parameters" not in sections and inspect.isclass(value):  # a result, which users read and do not make
        assert set(parameters) <= set(entries_of(sections.get("Attributes", "")))
    else:
        assert entries_of(sections.get("Parameters", "")) == parameters
    has_result = not inspect.isclass(value) and signature.return_annotation not in (None, "None")
    assert bool(entries_of(sections.get("Returns", "") + sections.get("Yields", ""))) == has_result


@pytest.mark.parametrize("name", WITH_EXAMPLES)
@pytest.mark.usefixtures("as_a_reader")
def test_example_runs(name):
    example = doctest.DocTestParser().get_doctest(sections_of(PUBLIC[name])["Examples"], {"wb": wb}, name, None, 0)
    report, runner = [], doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    failed, attempted = runner.run(example, out=report.append)
    assert attempted
    assert not failed, "".join(report)


def test_pages_that_docstrings_name_exist(request):
    pages = {page for value in PUBLIC.values() for page in re.findall(r"docs/[\w-]+\.md", value.__doc__)}
    assert pages
    assert [page for page in pages if not (request.config.rootpath / page).exists()] == []
