"""Plays the story once for each fault."""

import compileall
import multiprocessing
import os
import random
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from deviceplugin.sim.rig import COMMAND
from tests.injection.site.steps import HANG, KILL, LASTING, ONCE, Fault
from tests.injection.story import Broken, Story
from tests.support import TOP

NOT_REACHED, HELD = "not reached", "held"
_CONSTANT = re.compile(r"0000:.*/(device|subsystem_\w+|class|numa_node|reset_method)")
_STORIES_PER_CORE = 4
"""A story spends most of its time waiting."""


def _is_distinct(step):
    """A look reads the constant files in one go, so after the start `vendor` stands for all."""
    return step.stage == "start" or not _CONSTANT.fullmatch(step.path)


def faults(command=COMMAND):
    """Every fault that can be injected into the steps which the story takes without one."""
    compileall.compile_dir(TOP / "deviceplugin", quiet=1)  # it is started thousands of times
    found = []
    for step in sorted(filter(_is_distinct, Story(command).play())):
        # The kernel lists a directory of sysfs by itself, so no driver can make that hang.
        modes = (ONCE, LASTING, KILL) if step.kind == "list" else (ONCE, LASTING, HANG, KILL)
        for mode in modes:
            # What is lost in a restart is what a write or a call has failed to do.
            if step.kind in ("write", "call") and mode == LASTING:
                found += (Fault(step, mode, restarts) for restarts in range(3))
            else:
                found.append(Fault(step, mode, random.Random(str((step, mode))).randrange(3)))
    return found


def outcome(command, fault):
    """HELD, NOT_REACHED if that step did not come up in this run, or else what has gone wrong."""
    try:
        return HELD if Story(command, fault).play() else NOT_REACHED
    except Broken as broken:
        return "\n".join([str(broken), *broken.__notes__])


def outcomes(chosen, command=COMMAND, workers=None):
    """Yields each fault with its outcome."""
    fresh = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
    with ProcessPoolExecutor(workers or _STORIES_PER_CORE * os.cpu_count(), fresh) as pool:
        try:
            yield from zip(chosen, pool.map(partial(outcome, command), chosen), strict=True)
        finally:
            pool.shutdown(cancel_futures=True)
