"""Reads each GPU's module ID from the saved output of `nvidia-smi -q`.

Only two kinds of line matter, so the output may also have been put through grep:

    GPU 00000000:18:00.0
        Module ID                         : 2

Newer drivers spell the second `Module Id`, and have it under `Platform Info`.
"""

import json
import re

from msgspec import Struct

from deviceplugin.config import document
from deviceplugin.config.errors import ConfigError
from deviceplugin.core import names

_GPU_LINE = re.compile(r"GPU\s+(?P<address>\w+:\w+:\S+)", re.IGNORECASE)
_MODULE_LINE = re.compile(r"Module\s+ID\s*:\s*(?P<value>.*)", re.IGNORECASE)
_MODULE_ID = re.compile("[1-9][0-9]?")
_MAX_SHOWN = 40
_HOW_TO_SAVE = "save all of `nvidia-smi -q` on the host, while every GPU is on NVIDIA's driver"


class _Section(Struct):
    """The part of the file that is about one GPU."""

    address: str
    line: int
    values: list[str]
    """The text after each `Module ID :`, of which there should be one."""


def module_ids(path: str) -> dict[str, int]:
    """Each GPU's module ID, by its address. Raises ConfigError unless each has one of its own."""
    data = document.read(path)
    sections = _sections(data.decode(json.detect_encoding(data), errors="replace"), path)
    if not sections:
        raise ConfigError(f"{path}: has no line such as `GPU 00000000:18:00.0`; {_HOW_TO_SAVE}")

    found: dict[str, int] = {}
    problems = []
    for section in sections:
        if problem := _why_unusable(section, found):
            problems.append(f"{path}: line {section.line}: {section.address} {problem}")
        else:
            found[section.address] = int(section.values[0])
    if problems:
        raise ConfigError(*problems)
    return dict(sorted(found.items()))


def _sections(text: str, path: str) -> list[_Section]:
    sections: list[_Section] = []
    for number, line in enumerate(text.splitlines(), start=1):
        if gpu := _GPU_LINE.fullmatch(line.strip()):
            try:
                sections.append(_Section(names.parse_address(gpu["address"]), number, []))
            except ValueError as error:
                shown = gpu["address"][:_MAX_SHOWN]
                raise ConfigError(f"{path}: line {number}: {shown!r}: {error}") from error
        elif module := _MODULE_LINE.fullmatch(line.strip()):
            if not sections:
                raise ConfigError(
                    f"{path}: line {number}: no line such as `GPU 00000000:18:00.0` says whose "
                    f"module ID this is; {_HOW_TO_SAVE}"
                )
            sections[-1].values.append(module["value"])
    return sections


def _why_unusable(section: _Section, earlier: dict[str, int]) -> str | None:
    """What is wrong with a GPU's module ID, given those of the GPUs before it."""
    only_the_board = "if it is not on the board, list the others with `nvidia-smi -q -i 0,1,...`"
    if not section.values:
        return f"has no line `Module ID`; {_HOW_TO_SAVE}"
    if len(section.values) > 1:
        return f"has {len(section.values)} lines `Module ID`; {_HOW_TO_SAVE}"
    (value,) = section.values
    if not _MODULE_ID.fullmatch(value):
        shown = value[:_MAX_SHOWN]
        return f"has the module ID {shown!r}, and not a number from 1 up; {only_the_board}"
    if earlier.get(section.address, int(value)) != int(value):
        return f"had the module ID {earlier[section.address]} above; give one server's output"
    for address, module_id in earlier.items():
        if module_id == int(value) and address != section.address:
            return f"has the module ID {value}, as {address} has; {only_the_board}"
    return None
