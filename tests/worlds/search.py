"""Visits every state of a world up to a depth, or walks through it at random.

A world is an immutable value with three methods. `events()` yields each event that can happen
next, as its name and a function that returns the world afterwards, or None if the event turns out
to change nothing. `check()` asserts the promises. `key()` is the same for two worlds that differ
only in what cannot matter, such as the UIDs of their pods.
"""

import random
from contextlib import contextmanager


@contextmanager
def _telling(story):
    try:
        yield
    except Exception as error:
        error.add_note("after: " + "; ".join(story))
        raise


def exhaust(start, depth):
    """Returns how many different states it has checked."""
    start.check()
    seen, frontier = {hash(start.key())}, [(start, ())]
    for level in range(1, depth + 1):
        reached = []
        for world, story in frontier:
            for name, happen in world.events():
                with _telling((*story, name)):
                    after = happen()
                    if after is None or (key := hash(after.key())) in seen:
                        continue
                    seen.add(key)
                    after.check()
                if level < depth:
                    reached.append((after, (*story, name)))
        frontier = reached
    return len(seen)


def walk(start, seed, steps):
    chance, world, story = random.Random(seed), start, [f"seed {seed}"]
    for _ in range(steps):
        name, happen = chance.choice(list(world.events()))
        with _telling((*story, name)):
            if after := happen():
                after.check()
                world = after
                story.append(name)
