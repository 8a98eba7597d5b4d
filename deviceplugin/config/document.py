"""Reads and writes YAML and JSON files, within limits that keep a hostile file cheap.

There are two parsers. `nodes` is for our own configuration: it keeps every value as text, with its
line. `values` is for other tools' files, and gives plain Python values. Both hand bytes to libyaml,
which then deals with byte order marks, UTF-16 and CRLF.

A few aliases can make a small file expand to billions of values. So both parsers first measure the
file on libyaml's stream of events, where nothing is expanded yet.
"""

import fcntl
import json
import os
import re
import signal
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import msgspec
import yaml

from deviceplugin.config.errors import ConfigError

REST_SECONDS = 3
"""How long a file must go unchanged before it counts as completely written."""
_WRITER_POLL_SECONDS = 1

_MIB = 1 << 20
MAX_BYTES = _MIB
# These three limits apply to the file as it would be with its aliases expanded.
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_TEXT = 4 * _MIB

_MAX_SHOWN = 120
"""How many characters of a line with a syntax error are quoted."""
_NO_BREAK_SPACE = "\xa0"
_STANDARD_INPUT = 0
_SURROGATE_PAIR = re.compile(
    # Backslashes that escape each other are passed over, so that the next one begins an escape.
    r"(?<!\\)(?P<backslashes>(?:\\\\)*)(?P<pair>\\ud[89ab]..\\ud[c-f]..)",
    re.IGNORECASE,
)
_T = TypeVar("_T")


def read(path: str) -> bytes:
    """The content of a file, or of standard input if `path` is `-`. Raises ConfigError."""
    try:
        data = _standard_input() if path == "-" else _read_limited(path)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: is larger than the limit of 1 MiB")
    return data


def seconds_until_whole(path: str) -> float:
    """How many seconds to wait until the file counts as completely written. 0 if it does now.

    Half of a file can be a valid configuration, and yet lack an `exclude`.
    """
    try:
        if path == "-" or _is_in_config_map(path):
            return 0
        status = os.stat(path)
    except OSError:
        return 0  # reading it will say why
    if not stat.S_ISREG(status.st_mode):
        return 0
    rest_left = REST_SECONDS - abs(time.time() - status.st_mtime)
    return max(rest_left, _WRITER_POLL_SECONDS if _has_writer(path) else 0)


def _is_in_config_map(path: str) -> bool:
    """Whether kubelet keeps the file. It swaps whole files in at once, by the link `..data`."""
    directory = os.path.dirname(os.path.abspath(path))
    return os.path.islink(f"{directory}/..data")


def _has_writer(path: str) -> bool:
    """Whether somebody has the file open for writing. The kernel then grants no read lease."""
    try:
        with open(path, "rb") as file:
            # A writer that comes during the lease has us signalled. The default, SIGIO, would end
            # this process, while SIGURG is ignored.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _read_limited(file: str | int) -> bytes:
    """Reads a path or a descriptor to one byte past the limit, which shows if it is too large."""
    with open(file, "rb", closefd=isinstance(file, str)) as opened:
        return opened.read(MAX_BYTES + 1)


@cache
def _standard_input() -> bytes:
    """The content of standard input. It is cached, since it can be read only once."""
    return _read_limited(_STANDARD_INPUT)


def nodes(data: bytes, path: str) -> list[yaml.Node]:
    """The root node of each document in a file, with every scalar as the text that was typed.

    So `0300` does not become 192, nor `0000:01:00.0` the number 60.0.
    """
    data = _as_yaml(data)
    with _as_config_error(data, path):
        _check_size(data, path)
        roots = yaml.compose_all(data, yaml.CBaseLoader)
        # A `---` at the end of a file is followed by an empty document.
        return [root for root in roots if root.value != ""]


def _as_yaml(data: bytes) -> bytes:
    """Makes JSON readable as YAML, and leaves anything else as it is.

    JSON is YAML, except that it writes a character such as an emoji as a pair of escapes.
    """

    def as_one_escape(match: re.Match[str]) -> str:
        character = json.loads(f'"{match["pair"]}"')
        return f"{match['backslashes']}\\U{ord(character):08x}"

    try:
        text = data.decode(json.detect_encoding(data))
        json.loads(text)
    except (ValueError, RecursionError):
        return data  # it is not JSON
    return _SURROGATE_PAIR.sub(as_one_escape, text).encode()


class _TextLoader(yaml.CSafeLoader):
    """A loader that leaves numbers and dates as text. PyYAML and Kubernetes disagree on those."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first_character: [
            (tag, pattern)
            for tag, pattern in resolvers
            if tag.endswith((":null", ":bool", ":merge"))
        ]
        for first_character, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }


# kubectl does not quote the value `<<`, so where that is no key it has to be read as text.
yaml.add_constructor("tag:yaml.org,2002:merge", lambda _, node: node.value, _TextLoader)


def values(data: bytes, path: str) -> list[Any]:
    """The documents of another tool's file, as plain values. Raises ConfigError.

    A List, as `kubectl get` prints it, is replaced by its items.
    """
    data = _as_yaml(data)
    with _as_config_error(data, path):
        _check_size(data, path)
        documents = list(yaml.load_all(data, _TextLoader))
    return [item for document in documents if document is not None for item in _items(document)]


def typed(value: object, kind: type[_T], path: str) -> _T:
    """Converts a result of `values` to `kind`. Raises ConfigError if it does not fit."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path}: {error}") from error


def _items(document: object) -> list[object]:
    items = document.get("items") if isinstance(document, dict) else None
    return items if isinstance(items, list) else [document]


class _Dumper(yaml.SafeDumper):
    """A dumper that indents a list below its key, and writes no aliases."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    is_word = re.fullmatch(r"[A-Za-z][-A-Za-z0-9_./]+", text)
    style = None if is_word else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)


def dump(*documents: object) -> str:
    """The documents as YAML, with all text but plain words in quotes.

    Without quotes, Helm and kubectl would take `1e04` for a number and `y` for true.
    """
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000)


@contextmanager
def _as_config_error(data: bytes, path: str) -> Iterator[None]:
    """Turns whatever PyYAML raises while it parses `data` into a ConfigError."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        problem += _syntax_hints(data, line)
        raise ConfigError(f"{path}: line {line}: not valid YAML or JSON: {problem}") from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        # PyYAML's constructors let plain errors through, as for the date 2026-13-01.
        problem = " ".join(str(error).split())
        raise ConfigError(f"{path}: not valid YAML or JSON: {problem}") from error


def _syntax_hints(data: bytes, line: int) -> str:
    """What to add to a syntax error: the line itself, and the first no-break space up to it.

    The usual causes cannot be seen in an editor: a tab, or a no-break space pasted from a web page.
    """
    try:
        lines = yaml.reader.Reader(data).buffer.rstrip("\0").splitlines()
    except yaml.YAMLError:
        return ""
    hints = ""
    wrong_line = lines[line - 1] if line <= len(lines) else ""
    if wrong_line.strip():
        hints += f", in {wrong_line[:_MAX_SHOWN]!r}"
    for number, text in enumerate(lines[:line], start=1):
        before_comment = text.partition("#")[0]
        if _NO_BREAK_SPACE in before_comment:
            return f"{hints}; line {number} has a no-break space"
    return hints


def _check_size(data: bytes, path: str) -> None:
    """Raises ConfigError if the file is past a limit, before anything is built from it."""
    meter = _SizeMeter()
    for event in yaml.parse(data, yaml.CBaseLoader):
        meter.count(event)
        if problem := meter.exceeded_limit():
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise ConfigError(f"{path}: line {line}: {problem}")


class _ExpandedSize(msgspec.Struct, frozen=True):
    """The size of one YAML node, with the aliases in it expanded."""

    values: int = 1
    characters: int = 0
    depth: int = 0
    """How many levels of lists and mappings the node has. A scalar has none."""


class _OpenCollection(msgspec.Struct):
    """A list or a mapping whose end the parser has yet to reach."""

    anchor: str | None
    values_before: int
    characters_before: int
    deepest: int
    """The deepest level reached inside the collection, counted from the top of the document."""


class _SizeMeter:
    """Adds up how large a file would be with its aliases expanded, one parser event at a time."""

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0
        self._deepest = 0
        self._open: list[_OpenCollection] = []
        self._by_anchor: dict[str | None, _ExpandedSize] = {}

    def count(self, event: yaml.Event) -> None:
        if isinstance(event, yaml.ScalarEvent):
            size = _ExpandedSize(characters=len(event.value))
            self._by_anchor[event.anchor] = size
            self._add(size)
        elif isinstance(event, yaml.AliasEvent):
            # An alias without an anchor is a syntax error, which the loader will report.
            self._add(self._by_anchor.get(event.anchor, _ExpandedSize()))
        elif isinstance(event, yaml.CollectionStartEvent):
            self._start_collection(event.anchor)
        elif isinstance(event, yaml.CollectionEndEvent):
            self._end_collection()

    def exceeded_limit(self) -> str | None:
        """The message for a limit that the events so far have passed, if there is one."""
        if self._deepest > MAX_DEPTH:
            return f"nesting is deeper than the limit of {MAX_DEPTH} levels, aliases included"
        if self._values > MAX_VALUES:
            return f"more than the limit of {MAX_VALUES} values, once aliases are expanded"
        if self._characters > MAX_TEXT:
            limit = f"{MAX_TEXT // _MIB} MiB of text"
            return f"more than the limit of {limit}, once aliases are expanded"
        return None

    def _add(self, size: _ExpandedSize) -> None:
        self._values += size.values
        self._characters += size.characters
        self._reach(len(self._open) + size.depth)

    def _reach(self, level: int) -> None:
        self._deepest = max(self._deepest, level)
        if self._open:
            self._open[-1].deepest = max(self._open[-1].deepest, level)

    def _start_collection(self, anchor: str | None) -> None:
        # An alias inside the very collection that it names would expand without end.
        self._by_anchor[anchor] = _ExpandedSize(values=MAX_VALUES)
        self._open.append(_OpenCollection(anchor, self._values, self._characters, deepest=0))
        self._add(_ExpandedSize())

    def _end_collection(self) -> None:
        ended = self._open.pop()
        self._reach(ended.deepest)
        self._by_anchor[ended.anchor] = _ExpandedSize(
            values=self._values - ended.values_before,
            characters=self._characters - ended.characters_before,
            depth=ended.deepest - len(self._open),
        )
