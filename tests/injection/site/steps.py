"""The steps that the processes of a simulated node take, and the one fault among them.

The processes share nothing but a directory, so that is where the injector keeps its state.
"""

import os
import re
import time
from collections import namedtuple
from contextlib import suppress

ONCE, LASTING, HANG, KILL = "fails once", "fails until lifted", "hangs", "is followed by a kill"
FAIL = "fail"
ANY = "*"

Step = namedtuple("Step", "stage program kind path")
"""`kind` is read, list, write or call. To repeat a step within a stage is no new step."""
Fault = namedtuple("Fault", "step mode restarts", defaults=[0])

_open, _readlink, _listdir = open, os.readlink, os.listdir


def _short(path):
    """One name for each file, whichever link leads to it and whatever random part it has."""
    path = re.sub(r"change-[0-9a-f]+", "change", path)
    path = re.sub(r"^host/sys/(bus/pci/devices|devices/.*)/(?=0000:)", "", path)
    return path.removeprefix("host/")


class Injector:
    def __init__(self, directory):
        self.directory = str(directory)

    def _get(self, name):
        with suppress(FileNotFoundError):
            return _readlink(f"{self.directory}/{name}")
        return None

    def _set(self, name, text):
        """A link holds the text, since that is made and read in one call."""
        os.symlink(text, new := f"{self.directory}/new")
        os.replace(new, f"{self.directory}/{name}")

    def _append(self, name, *words):
        with _open(f"{self.directory}/{name}", "a") as file:
            file.write("|".join(words) + "\n")

    def _lines(self, name):
        with suppress(FileNotFoundError), _open(f"{self.directory}/{name}") as file:
            return [line.split("|") for line in dict.fromkeys(file.read().splitlines())]
        return []

    def begin(self, stage):
        self._set("stage", stage)

    def arm(self, step, mode):
        for name in {"struck", "lifted"}.intersection(_listdir(self.directory)):
            os.remove(f"{self.directory}/{name}")
        self._set("fault", "|".join([*step, mode]))

    def lift(self):
        self._set("lifted", "yes")

    @property
    def has_struck(self):
        return bool(self._get("struck"))

    @property
    def steps(self):
        """Those that were taken while no fault was armed, in order."""
        return [Step(*words) for words in self._lines("steps")]

    @property
    def hung(self):
        """The process of each thread that has ever hung."""
        return [int(pid) for pid, _ in self._lines("hung")]

    @property
    def on_the_loop(self):
        return [path for program, path in self._lines("loop") if program == "serve"]

    def note_on_the_loop(self, program, path):
        self._append("loop", program, path)

    def step(self, program, kind, path):
        """Returns FAIL, KILL or None, and if the step is to hang, only once that is lifted."""
        here = Step(self._get("stage") or ANY, program, kind, _short(path))
        if not (fault := self._get("fault")):
            self._append("steps", *here)
            return None
        *step, mode = fault.split("|")
        if step[2:] != [here.kind, here.path] or self._get("lifted"):
            return None
        is_first = step[0] in (ANY, here.stage) and step[1] in (ANY, program) and self._strike()
        # A file that has gone bad is so for every process, and in every later stage.
        if not (is_first or (self.has_struck and mode in (LASTING, HANG))):
            return None
        if mode == HANG:
            self._append("hung", str(os.getpid()), str(time.monotonic()))
            while not self._get("lifted") and self._get("fault") == fault:
                time.sleep(0.1)
            return None
        return KILL if mode == KILL else FAIL

    def _strike(self):
        with suppress(FileExistsError):
            os.symlink("yes", f"{self.directory}/struck")
            return True
        return False
