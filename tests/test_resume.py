"""`--resume` skips a test only while all that it rests on is unchanged."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import TOP

FILES = {
    ".gitignore": "__pycache__\n.pytest_cache\n",
    "conftest.py": "def pytest_addoption(parser): parser.addoption('--newest', action='count')\n",
    "product.txt": "",
    "suite/__init__.py": "",
    "suite/test_alone.py": "def test_alone(): pass\n",
    "suite/test_base.py": "X = 1\ndef test_base(): pass\n",
    "suite/test_user.py": "from suite.test_base import X\ndef test_user(): assert X\n",
    "suite/test_untidy.py": "def test_untidy(request): request.addfinalizer(lambda: 1 / 0)\n",
}
ALL = {"alone", "base", "user", "untidy"}


def run_in(directory):
    command = sys.executable, "-m", "pytest", "-v", "-p", "tests.resume", "--resume"
    environment = os.environ | {"PYTHONPATH": str(TOP), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    return set(re.findall(r"::test_(\w+) PASSED", done.stdout))


@pytest.mark.parametrize(
    "edited, repeated",
    [
        ("suite/test_alone.py", {"alone", "untidy"}),
        ("suite/test_base.py", ALL),
        ("product.txt", ALL),
    ],
)
def test_an_edit_or_a_failed_teardown_repeats_what_it_bears_on(tmp_path, edited, repeated):
    (tmp_path / "suite").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    assert run_in(tmp_path) == ALL
    (tmp_path / edited).write_text(FILES[edited] + "# edited\n")
    assert run_in(tmp_path) == repeated
