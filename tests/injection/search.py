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
from tests.injection.story import BYSTANDER, SHARED, Broken, Story
from tests.support import TOP

NOT_REACHED, HELD = "not reached", "held"
_CONSTANT = re.compile(r"0000:.*/(device|subsystem_\w+|class|numa_node|reset_method)")
_STORIES_PER_CORE = 4
"""A story spends most of its time waiting."""


def faults(command=COMMAND):
    """Every fault that can be injected into the steps which the story takes without one."""
    compileall.compile_dir(TOP / "deviceplugin", quiet=1)  # it is started thousands of times
    steps = sorted(filter(_is_distinct, Story(command).play()))
    reads = [step for step in steps if step.kind in ("read", "list")]
    found = []
    for step in steps:
        is_read = step in reads
        found.append(Fault(step, ONCE, 0 if is_read else _some_restarts(step, ONCE)))
        # What is lost in a restart is what a write or a call has failed to do.
        for restarts in [_some_restarts(step, LASTING)] if is_read else range(3):
            found.append(Fault(step, LASTING, restarts))
        # The kernel lists a directory of sysfs by itself, so no driver can make that hang.
        if step.kind != "list":
            found.append(Fault(step, HANG, _some_restarts(step, HANG)))
        if not is_read:
            found.append(Fault(step, KILL, _some_restarts(step, KILL)))
    # A read leaves nothing behind, so one kill stands for all of a program's reads in a stage.
    return found + [Fault(step, KILL) for step in {s[:2]: s for s in reads}.values()]


def _is_distinct(step):
    """A look reads a device's constant files in one go. `vendor` stands for them all, except for
    the pods' GPU at the start. The bystander is there to show what no fault has touched."""
    if _CONSTANT.fullmatch(step.path):
        return step.stage == "start" and step.path.startswith(SHARED)
    return not step.path.startswith(BYSTANDER)


def _some_restarts(step, mode):
    return random.Random(str((step, mode))).randrange(3)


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
