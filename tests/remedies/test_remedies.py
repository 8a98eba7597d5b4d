"""Follows each remedy of the table, and checks that the table has every remedy."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

from deviceplugin.sim.rig import until
from tests.remedies import wordings
from tests.remedies.table import ROWS
from tests.support import flat

for _file in sorted(Path(__file__).parent.glob("rows_*.py")):
    importlib.import_module(f"{__package__}.{_file.stem}")

_NEED_CONTROL_PLANE = {"control_plane", "fleet", "demand"}


def _parameter(row):
    """The row for pytest. Those that need an API server go to the one process that starts it."""
    needs_control_plane = _NEED_CONTROL_PLANE & inspect.signature(row.build).parameters.keys()
    marks = [pytest.mark.xdist_group("control-plane")] if needs_control_plane else []
    return pytest.param(row, id=row.name, marks=marks)


def _wait_for(look, is_right):
    """Looks until the text is right, and returns the last text in any case."""
    text = ""

    def has_become_right():
        nonlocal text
        text = flat(look())
        return is_right(text)

    try:
        until(has_become_right, seconds=30, pause=0.1)
    except TimeoutError:
        print("the last look showed:", text)
    return text


@pytest.mark.parametrize("row", [_parameter(row) for row in ROWS])
def test_the_remedy_ends_the_trouble(row, request):
    fixtures = inspect.signature(row.build).parameters
    trouble = row.build(*map(request.getfixturevalue, fixtures))
    remedy = re.compile(".*?".join(map(re.escape, row.remedy.split("..."))))

    before = _wait_for(trouble.look, lambda text: row.problem in text and remedy.search(text))
    assert row.problem in before
    shown = remedy.search(before)
    assert shown, before

    trouble.follow(shown[0])

    assert row.problem not in _wait_for(trouble.look, lambda text: row.problem not in text)


def _has_row(wording):
    of_its_source = [row for row in ROWS if wording.source in row.sources]
    return any(wording.text in f"{row.problem}; {row.remedy}" for row in of_its_source)


def test_every_remedy_has_a_row():
    without_row = [wording for wording in sorted(wordings.in_source()) if not _has_row(wording)]
    assert not without_row, "\n".join(f"{source}: {text}" for source, text in without_row)


def test_a_new_remedy_is_found_however_it_is_put_together():
    module = """
ADVICE = {404: "look elsewhere"}
class Reason:
    problem: str
    remedy: str
def direct():
    return Reason("no light", "turn it on")
def indirect(is_old, status):
    remedy = f"replace {status} today" if is_old else ADVICE[status]
    remedy += ", and reboot"
    return replace(direct(), remedy=remedy)
def _better_remedy():
    return "try another socket"
"""
    assert wordings.in_modules({"lamp": ast.parse(module)}) == {
        ("lamp.direct", "turn it on"),
        ("lamp.indirect", "replace"),
        ("lamp.indirect", "today"),
        ("lamp.indirect", "look elsewhere"),
        ("lamp.indirect", ", and reboot"),
        ("lamp._better_remedy", "try another socket"),
    }
