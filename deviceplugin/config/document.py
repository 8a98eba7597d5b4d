"""Reads a YAML or JSON file within limits. Given bytes, libyaml handles BOMs, UTF-16 and CRLF."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml

from deviceplugin.config.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_TEXT = 4 << 20


def read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: is larger than the limit of 1 MiB")
    return data


def nodes(data: bytes, path: str) -> yaml.Node:
    """The document with every scalar as typed: `0300` is not 192, nor `0000:01:00.0` 60.0."""
    with _checked(data, path):
        documents = [
            document
            for document in yaml.compose_all(data, yaml.CBaseLoader)
            if document.value != ""  # what follows a closing `---`
        ]
    if not documents:
        raise ConfigError(f"{path}: line 1: the file is empty")
    if len(documents) > 1:
        line = documents[1].start_mark.line + 1
        raise ConfigError(f"{path}: line {line}: a second document starts here; expected one")
    document: yaml.Node = documents[0]
    return document


def values(data: bytes, path: str) -> list[Any]:
    """Another tool's documents, with the types that it would give them."""
    with _checked(data, path):
        return [each for each in yaml.load_all(data, yaml.CSafeLoader) if each is not None]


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
    anchored: dict[str | None, tuple[int, int]] = {}
    open_collections: list[tuple[str | None, int, int]] = []
    for event in yaml.parse(data, yaml.CBaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values, text))
            anchored[event.anchor] = MAX_VALUES, 0  # an alias from inside would have no end
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, text_before = open_collections.pop()
            anchored[anchor] = values - values_before, text - text_before
        elif isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.ScalarEvent):
                anchored[event.anchor] = 1, len(event.value)
            more_values, more_text = anchored.get(event.anchor, (1, 0))
            values, text = values + more_values, text + more_text
        if len(open_collections) > MAX_DEPTH:
            problem = f"nesting is deeper than the limit of {MAX_DEPTH} levels"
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
