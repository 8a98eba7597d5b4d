"""`--resume`: remembers which tests have passed on these very files, and goes on from there."""

import hashlib
import subprocess

import pytest


def pytest_addoption(parser):
    parser.addoption("--resume", action="store_true", help="skip what has passed on these files")


def pytest_configure(config):
    if config.option.resume:
        config.pluginmanager.register(Results(config))


class Results:
    def __init__(self, config):
        listing = "git", "ls-files", "-coz", "--exclude-standard"
        names = subprocess.check_output(listing, cwd=config.rootpath, text=True).split("\0")
        digest = hashlib.sha256(str(config.option.newest).encode())
        for file in filter(
            lambda file: file.is_file(), map(config.rootpath.joinpath, sorted(names))
        ):
            digest.update(file.name.encode() + file.read_bytes())
        self._file = config.cache.mkdir("passed") / digest.hexdigest()[:16]
        self._file.touch()
        self._is_worker, self._has_passed = hasattr(config, "workerinput"), {}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        passed = set(self._file.read_text().splitlines())
        for item in (item for item in items if item.nodeid in passed):
            item.add_marker(pytest.mark.skip(reason="it has passed on these files"))

    def pytest_runtest_logreport(self, report):
        """Its teardown has to pass too."""
        name = report.nodeid
        self._has_passed[name] = self._has_passed.get(name, True) and report.passed
        if report.when == "teardown" and self._has_passed[name] and not self._is_worker:
            with self._file.open("a") as file:
                print(name, file=file)
