"""The borders that import-linter cannot see."""

import ast
from collections import Counter

from deviceplugin.store.documents import Document
from tests.planted import FAULTS
from tests.support import TOP

SOURCES = [file for file in (TOP / "deviceplugin").rglob("*.py") if "_pb2" not in file.name]


def test_no_two_classes_share_a_name():
    found = (node for file in SOURCES for node in ast.walk(ast.parse(file.read_text())))
    names = Counter(node.name.lstrip("_") for node in found if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_only_the_store_names_a_state_file():
    files = [kind.FILE for kind in Document.__subclasses__() if hasattr(kind, "FILE")]
    naming = {f.parent.name for f in SOURCES if any(name in f.read_text() for name in files)}
    assert naming == {"store"}


def test_each_fault_to_plant_has_one_place_in_the_source():
    places = {f.name: (TOP / "deviceplugin" / f.file).read_text().count(f.right) for f in FAULTS}
    assert places == dict.fromkeys(places, 1)
