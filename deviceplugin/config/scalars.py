"""Parsers for the single values of a configuration.

Each takes the text as it was typed, and returns the value in the spelling that the rest of the
plugin compares. For a wrong value it raises a ValueError that says what was expected.
"""

import re
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from functools import lru_cache
from sys import intern
from typing import TypeVar

from deviceplugin.core import names
from deviceplugin.core.selection.resources import Guard
from deviceplugin.core.selection.selectors import mdev_spelling

MAX_VFS = 4096
"""The limit on a `perCard`, and on the indexes of `vfIndex`."""
_MAX_NODE_NAME = 253
_E = TypeVar("_E", bound=Enum)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError("expected true or false")
    return _BOOLEANS[text.lower()]


def choice(kind: type[_E]) -> Callable[[str], _E]:
    """Makes a parser that accepts the values of this enum, in any letter case."""

    def parse(text: str) -> _E:
        try:
            return kind(text.lower())
        except ValueError:
            choices = ", ".join(member.value for member in kind)
            raise ValueError(f"expected one of {choices}") from None

    return parse


def guard(text: str) -> Guard:
    """A `handoffGuard`: `pods`, or any spelling of true or false."""
    if text.lower() in _BOOLEANS:
        return Guard.FULL if boolean(text) else Guard.OFF
    return choice(Guard)(text)


def number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise ValueError("expected a whole number, 0 or more")
    return int(text)


def per_card(text: str) -> int | None:
    """A `perCard`. None stands for `max`, which is as many as fit."""
    if text.lower() == "max":
        return None
    if not re.fullmatch(r"[0-9]{1,4}", text) or int(text) > MAX_VFS:
        raise ValueError(f"expected `max`, or a number up to {MAX_VFS}")
    return int(text)


def lower_case_text(text: str) -> str:
    """Any text but an empty one, in lower case."""
    if not text:
        raise ValueError("expected a value")
    return text.lower()


def node_pattern(text: str) -> str:
    """An item of `nodes`: a node's name, or a glob."""
    if len(text) > _MAX_NODE_NAME:
        raise ValueError(
            f"expected a node's name, or a glob, of at most {_MAX_NODE_NAME} characters"
        )
    return lower_case_text(text)


def node_label(key: str, value: str) -> tuple[str, str]:
    """A Kubernetes label of a `nodeSelector`. Unlike our own values, it keeps its letter case."""
    if not re.fullmatch(r"([-a-z0-9.]{1,253}/)?[-\w.]{1,63}", key, re.ASCII):
        raise ValueError(f"{key[:80]!r} is not the key of a label")
    if not re.fullmatch(r"[-\w.]{0,63}", value, re.ASCII):
        raise ValueError("expected a label's value: up to 63 letters, digits, '-', '_' or '.'")
    return key, value


def address_or_name(text: str) -> str:
    """A PF or an mdev's parent, by PCI address or by name. No interface's name has a colon."""
    return names.parse_address(text) if ":" in text else lower_case_text(text)


def pf(text: str) -> str:
    """A key of `prepare.vfs`: a PF's path, its PCI address, or the name of its interface."""
    return names.parse_path(text) if "/" in text else address_or_name(text)


def file_on_node(text: str) -> str:
    """The absolute path of a file. The chart mounts its folder, so that must not be the root."""
    if not re.fullmatch(r"(/[-\w.+@]+){2,}", text, re.ASCII) or {".", ".."} & set(text.split("/")):
        raise ValueError("expected the absolute path of a file in a folder, such as /run/dir/file")
    return text


def is_glob(text: str) -> bool:
    return not set(text).isdisjoint("*?[")


def _without_0x(text: str) -> str:
    """The text in lower case, and without the `0x` before any of its numbers."""
    return re.sub(r"\b0x", "", text.lower())


def _hexadecimal(pattern: str, expected: str) -> Callable[[str], list[str]]:
    """Makes a parser for hexadecimal IDs. In `pattern`, a regular expression, X is one digit."""

    def parse(text: str) -> list[str]:
        digits = _without_0x(text)
        if not re.fullmatch(pattern.replace("X", "[0-9a-f]"), digits):
            raise ValueError(f"expected {expected}")
        return [digits]

    return parse


def _address_pattern(text: str) -> list[str]:
    """A selector's `address`: a PCI address, a mediated device's UUID, or a glob."""
    if not is_glob(text):
        if names.USB_PORT.fullmatch(text):
            raise ValueError("expected a PCI address; a USB port goes under `usbPort`")
        return [text if names.UUID.fullmatch(text) else names.parse_address(text)]
    glob = _without_0x(text)
    if not re.fullmatch(r"[-0-9a-f:.*?!\[\]]{1,64}", glob) or glob.count("[") != glob.count("]"):
        raise ValueError("expected a PCI address, or a glob such as 0000:3b:00.*")
    # Only `bus:device.function` lacks the domain. A leading `*` may stand for it.
    has_domain = glob.count(":") != 1 or re.match(r"[0-9a-f]{4,}:|\*", glob)
    return [glob if has_domain else "0000:" + glob]


def _usb_port(text: str) -> list[str]:
    if not names.USB_PORT.fullmatch(text):
        raise ValueError("expected a bus and its ports, such as 1-2.3")
    return [text]


@lru_cache(maxsize=64)  # a YAML alias can repeat one long text many times
def _vf_indexes(text: str) -> Collection[str]:
    """Each index that a list such as `0,2-7` stands for, once."""
    ranges = sorted(map(_index_range, set(text.split(","))), key=lambda indexes: indexes.start)
    found: list[str] = []
    first_unseen = 0
    for indexes in ranges:
        # Skipping the overlap keeps a text with thousands of long ranges cheap.
        unseen = range(max(indexes.start, first_unseen), indexes.stop)
        found.extend(intern(str(index)) for index in unseen)
        first_unseen = max(first_unseen, indexes.stop)
    return found


def _index_range(text: str) -> range:
    """The indexes of one item of that list, such as `0` or `2-7`."""
    if match := re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", text):
        first = int(match[1])
        last = int(match[2]) if match[2] else first
        if first <= last < MAX_VFS:
            return range(first, last + 1)
    raise ValueError(f"expected indexes below {MAX_VFS} and rising ranges, such as 0,2-7")


def _vgpu_type(text: str) -> list[str]:
    """A vGPU profile, by its name or by its number."""
    is_name = text[:1].isalpha()
    return [mdev_spelling(text) if is_name else str(number(text))]


SELECTOR_VALUES: Mapping[str, Callable[[str], Collection[str]]] = {
    "id": _hexadecimal("X{4}:X{4}", "vendor:device, such as 10de:2236"),
    "vendor": _hexadecimal("X{4}", "four hex digits, such as 10de"),
    "device": _hexadecimal("X{4}", "four hex digits, such as 2236"),
    "subsystem": _hexadecimal("X{4}:X{4}", "vendor:device, such as 10de:1482"),
    "class": _hexadecimal("(XX){1,3}", "2, 4 or 6 hex digits, such as 0300"),
    "address": _address_pattern,
    "driver": lambda text: [lower_case_text(text).replace("_", "-")],
    "numaNode": lambda text: [str(number(text))],
    "parent": lambda text: [address_or_name(text)],
    "vfIndex": _vf_indexes,
    "path": lambda text: [names.parse_path(text)],
    "slot": lambda text: [lower_case_text(text)],
    "serial": lambda text: [lower_case_text(text)],
    "usbId": _hexadecimal("X{4}:X{4}", "vendor:product, such as 0529:0001"),
    "usbPort": _usb_port,
    "mdevType": lambda text: [mdev_spelling(lower_case_text(text))],
    "vgpuType": _vgpu_type,
}
"""The parser for each key of a selector. Each returns a collection, as a range has many values."""
