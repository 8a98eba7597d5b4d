"""What each value in a configuration may look like. A ValueError says what was expected."""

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
_E = TypeVar("_E", bound=Enum)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError("expected true or false")
    return _BOOLEANS[text.lower()]


def choice(kind: type[_E]) -> Callable[[str], _E]:
    def parse(text: str) -> _E:
        try:
            return kind(text.lower())
        except ValueError:
            raise ValueError(f"expected one of {', '.join(m.value for m in kind)}") from None

    return parse


def guard(text: str) -> Guard:
    return choice(Guard)(str(_BOOLEANS.get(text.lower(), text)))


def number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise ValueError("expected a whole number, 0 or more")
    return int(text)


def per_card(text: str) -> int | None:
    if text.lower() == "max":
        return None
    if not re.fullmatch(r"[0-9]{1,4}", text) or int(text) > MAX_VFS:
        raise ValueError(f"expected `max`, or a number up to {MAX_VFS}")
    return int(text)


def label(text: str) -> str:
    if not text:
        raise ValueError("expected a value")
    return text.lower()


def node_pattern(text: str) -> str:
    if len(text) > 253:
        raise ValueError("expected a node's name, or a glob, of at most 253 characters")
    return label(text)


def node_label(key: str, value: str) -> tuple[str, str]:
    """Unlike our own values, a label keeps its letter case."""
    if not re.fullmatch(r"([-a-z0-9.]{1,253}/)?[-\w.]{1,63}", key, re.ASCII):
        raise ValueError(f"{key[:80]!r} is not the key of a label")
    if not re.fullmatch(r"[-\w.]{0,63}", value, re.ASCII):
        raise ValueError("expected a label's value: up to 63 letters, digits, '-', '_' or '.'")
    return key, value


def address_or_name(text: str) -> str:
    """A PF or an mdev's parent. No interface has a colon in its name."""
    return names.parse_address(text) if ":" in text else label(text)


def pf(text: str) -> str:
    return names.parse_path(text) if "/" in text else address_or_name(text)


def _hexadecimal(pattern: str, expected: str) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        digits = re.sub(r"\b0x", "", text.lower())
        if not re.fullmatch(pattern.replace("X", "[0-9a-f]"), digits):
            raise ValueError(f"expected {expected}")
        return [digits]

    return parse


def _address_pattern(text: str) -> list[str]:
    if set(text).isdisjoint("*?["):
        if names.USB_PORT.fullmatch(text):
            raise ValueError("expected a PCI address; a USB port goes under `usbPort`")
        return [names.parse_device_id(text)]
    glob = re.sub(r"\b0x", "", text.lower())
    if not re.fullmatch(r"[-0-9a-f:.*?!\[\]]{1,64}", glob) or glob.count("[") != glob.count("]"):
        raise ValueError("expected a PCI address, or a glob such as 0000:3b:00.*")
    has_domain = glob.count(":") != 1 or re.match(r"[0-9a-f]{4,}:|\*", glob)
    return [glob if has_domain else "0000:" + glob]


def _usb_port(text: str) -> list[str]:
    if not names.USB_PORT.fullmatch(text):
        raise ValueError("expected a bus and its ports, such as 1-2.3")
    return [text]


@lru_cache(maxsize=64)  # an alias repeats it
def _indexes(text: str) -> Collection[str]:
    chosen = 0  # one bit for each, so that a long range costs no more than a short one
    for part in set(text.split(",")):
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < MAX_VFS:
            raise ValueError(f"expected indexes below {MAX_VFS} and rising ranges, such as 0,2-7")
        chosen |= (2 << int(match[2] or match[1])) - (1 << int(match[1]))
    runs = re.finditer("1+", f"{chosen:b}"[::-1])
    return [intern(str(index)) for run in runs for index in range(*run.span())]


SELECTOR_VALUES: Mapping[str, Callable[[str], Collection[str]]] = {
    "id": _hexadecimal("X{4}:X{4}", "vendor:device, such as 10de:2236"),
    "vendor": _hexadecimal("X{4}", "four hex digits, such as 10de"),
    "device": _hexadecimal("X{4}", "four hex digits, such as 2236"),
    "subsystem": _hexadecimal("X{4}:X{4}", "vendor:device, such as 10de:1482"),
    "class": _hexadecimal("(XX){1,3}", "2, 4 or 6 hex digits, such as 0300"),
    "address": _address_pattern,
    "driver": lambda text: [label(text).replace("_", "-")],
    "numaNode": lambda text: [str(number(text))],
    "parent": lambda text: [address_or_name(text)],
    "vfIndex": _indexes,
    "path": lambda text: [names.parse_path(text)],
    "slot": lambda text: [label(text)],
    "serial": lambda text: [label(text)],
    "usbId": _hexadecimal("X{4}:X{4}", "vendor:product, such as 0529:0001"),
    "usbPort": _usb_port,
    "mdevType": lambda text: [mdev_spelling(label(text))],
    "vgpuType": lambda text: [mdev_spelling(text) if text[:1].isalpha() else str(number(text))],
}
