"""`--resume`: remembers which tests have passed on these very files, and goes on from there.

An edit of a test module repeats that module's tests. Any other edit repeats them all.
"""

import hashlib
import subprocess

import pytest


def pytest_addoption(parser):
    parser.addoption("--resume", action="store_true", help="skip what has passed on these files")


def pytest_configure(config):
    if config.option.resume:
        config.pluginmanager.register(Results(config))


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Results:
    def __init__(self, config):
        top, listing = config.rootpath, ("git", "ls-files", "-coz", "--exclude-standard")
        names = subprocess.check_output(listing, cwd=top, text=True).split("\0")
        files = {n: (top / n).read_bytes() for n in sorted(names) if (top / n).is_file()}
        self._digests = {name: digest(content) for name, content in files.items()}

        def stands_alone(name):
            imported = f"from {name.removesuffix('.py').replace('/', '.')} import".encode()
            return "/test_" in name and not any(imported in each for each in files.values())

        shared = [each for each in self._digests.items() if not stands_alone(each[0])]
        self._file = config.cache.mkdir("passed") / digest(config.option.newest, shared)
        self._file.touch()
        self._is_worker, self._has_passed = hasattr(config, "workerinput"), {}

    def _line(self, nodeid):
        return f"{self._digests[nodeid.partition('::')[0]]} {nodeid}"

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        passed = set(self._file.read_text().splitlines())
        for item in (item for item in items if self._line(item.nodeid) in passed):
            item.add_marker(pytest.mark.skip(reason="it has passed on these files"))

    def pytest_runtest_logreport(self, report):
        """Its teardown has to pass too."""
        name = report.nodeid
        self._has_passed[name] = self._has_passed.get(name, True) and report.passed
        if report.when == "teardown" and self._has_passed[name] and not self._is_worker:
            with self._file.open("a") as file:
                print(self._line(name), file=file)
