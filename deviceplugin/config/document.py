"""YAML and JSON files, within limits. Given bytes, libyaml handles BOMs, UTF-16 and CRLF."""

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

MAX_BYTES = 1 << 20
REST_SECONDS = 3
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_TEXT = 4 << 20
_SURROGATES = re.compile(r"(?<!\\)((?:\\\\)*)(\\ud[89ab]..\\ud[c-f]..)", re.IGNORECASE)
_T = TypeVar("_T")


def read(path: str) -> bytes:
    """`-` is standard input."""
    try:
        data = _standard_input() if path == "-" else _head(path)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: is larger than the limit of 1 MiB")
    return data


def whole_in(path: str) -> float:
    """Seconds until the file counts as whole. Half of one can be valid, and lack an `exclude`."""
    try:
        if path == "-" or os.path.islink(f"{os.path.dirname(os.path.abspath(path))}/..data"):
            return 0  # kubelet swaps a ConfigMap's files in at once
        status = os.stat(path)
    except OSError:
        return 0  # reading it will say why
    if not stat.S_ISREG(status.st_mode):
        return 0
    return max(REST_SECONDS - abs(time.time() - status.st_mtime), _has_writer(path))


def _has_writer(path: str) -> bool:
    """The kernel grants no read lease on a file that somebody has open for writing."""
    try:
        with open(path, "rb") as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # SIGIO would end us
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _head(file: str | int) -> bytes:
    with open(file, "rb", closefd=isinstance(file, str)) as opened:
        return opened.read(MAX_BYTES + 1)


@cache
def _standard_input() -> bytes:
    return _head(0)


def nodes(data: bytes, path: str) -> list[yaml.Node]:
    """The documents with every scalar as typed: `0300` is not 192, nor `0000:01:00.0` 60.0."""
    with _checked(data := _as_yaml(data), path):
        documents = yaml.compose_all(data, yaml.CBaseLoader)
        return [each for each in documents if each.value != ""]  # what follows a closing `---`


def _as_yaml(data: bytes) -> bytes:
    """JSON is YAML, but for the pairs of escapes in which it writes an emoji."""

    def joined(pair: re.Match[str]) -> str:
        character = json.loads(f'"{pair[2]}"')
        return f"{pair[1]}\\U{ord(character):08x}"

    try:
        json.loads(text := data.decode(json.detect_encoding(data)))
    except (ValueError, RecursionError):
        return data
    return _SURROGATES.sub(joined, text).encode()


class _TextLoader(yaml.CSafeLoader):
    """Knows no numbers or dates, on which Python's YAML and that of Kubernetes disagree."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [each for each in resolvers if each[0].endswith((":null", ":bool", ":merge"))]
        for first, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }


# kubectl does not quote the value `<<`.
yaml.add_constructor("tag:yaml.org,2002:merge", lambda _, node: node.value, _TextLoader)


def values(data: bytes, path: str) -> list[Any]:
    """Another tool's documents. A List, as `kubectl get` prints it, stands for its items."""
    with _checked(data := _as_yaml(data), path):
        documents = [each for each in yaml.load_all(data, _TextLoader) if each is not None]
    return [item for each in documents for item in _items(each)]


def _items(document: object) -> list[object]:
    items = document.get("items") if isinstance(document, dict) else None
    return items if isinstance(items, list) else [document]


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    is_word = re.fullmatch(r"[A-Za-z][-A-Za-z0-9_./]+", text)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if is_word else '"')


_Dumper.add_representer(str, _represent_text)


def dump(*documents: object) -> str:
    """All but plain words is quoted: to Helm and kubectl, `1e04` is a number and `y` is true."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000)


@contextmanager
def _checked(data: bytes, path: str) -> Iterator[None]:
    try:
        _check_size(data, path)
        yield
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        problem += _evidence(data, line)
        raise ConfigError(f"{path}: line {line}: not valid YAML or JSON: {problem}") from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        # PyYAML's constructors let plain errors through, as for the date 2026-13-01.
        problem = " ".join(str(error).split())
        raise ConfigError(f"{path}: not valid YAML or JSON: {problem}") from error


def _evidence(data: bytes, line: int) -> str:
    """The usual causes cannot be seen: a tab, or a no-break space pasted from a web page."""
    try:
        lines = yaml.reader.Reader(data).buffer.rstrip("\0").splitlines()
    except yaml.YAMLError:
        return ""
    shown = "".join(f", in {text[:120]!r}" for text in lines[line - 1 : line] if text.strip())
    pasted = (n for n, text in enumerate(lines[:line], 1) if "\xa0" in text.partition("#")[0])
    return shown + next((f"; line {n} has a no-break space" for n in pasted), "")


def _check_size(data: bytes, path: str) -> None:
    """Count on the event stream, before anything recursive or exponential is built."""
    values = text = 0
    anchored: dict[str | None, tuple[int, int, int]] = {}
    open_collections: list[tuple[str | None, int, int]] = []
    deepest = [0]  # within each open collection
    for event in yaml.parse(data, yaml.CBaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values, text))
            deepest.append(len(open_collections))
            anchored[event.anchor] = MAX_VALUES, 0, 0  # an alias from inside would have no end
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, text_before = open_collections.pop()
            reached = deepest.pop()
            deepest[-1] = max(deepest[-1], reached)
            anchored[anchor] = (
                values - values_before,
                text - text_before,
                reached - len(open_collections),
            )
        elif isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.ScalarEvent):
                anchored[event.anchor] = 1, len(event.value), 0
            more_values, more_text, depth = anchored.get(event.anchor, (1, 0, 0))
            deepest[-1] = max(deepest[-1], len(open_collections) + depth)
            values, text = values + more_values, text + more_text
        if deepest[-1] > MAX_DEPTH:
            problem = f"nesting is deeper than the limit of {MAX_DEPTH} levels, aliases included"
        elif values > MAX_VALUES:
            problem = f"more than the limit of {MAX_VALUES} values, once aliases are expanded"
        elif text > MAX_TEXT:
            problem = (
                f"more than the limit of {MAX_TEXT >> 20} MiB of text, once aliases are expanded"
            )
        else:
            continue
        line = event.start_mark.line + 1 if event.start_mark else 1
        raise ConfigError(f"{path}: line {line}: {problem}")


def typed(value: object, kind: type[_T], path: str) -> _T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path}: {error}") from error
