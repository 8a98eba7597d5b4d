"""Prints the receipts of erases, for `release --erase` and for `history`."""

from collections.abc import Iterable, Mapping
from typing import Any

import click

from deviceplugin.cli import output
from deviceplugin.doctor import describe

_LABEL_WIDTH = 14


def print_all(receipts: Iterable[Mapping[str, Any]]) -> None:
    """Prints receipts as `describe.receipt` has them. Those of a cluster also have a `node`."""
    for receipt in receipts:
        where = f" on {receipt['node']}" if "node" in receipt else ""
        click.echo()
        output.paragraph(f"Receipt for {receipt['device']}{where}")
        for label, text in _lines(receipt).items():
            output.paragraph(text, f"  {label}:".ljust(_LABEL_WIDTH))


def _lines(receipt: Mapping[str, Any]) -> dict[str, str]:
    return {
        "Serial": receipt["serial"],
        "Model": f"{receipt['model'] or 'not told'} ({receipt['pciId']})",
        "Data of": " or ".join(receipt["dataOf"]) or "no namespace that we know of",
        "Asked by": receipt["askedBy"],
        "Method": receipt["method"] or "none was begun",
        "Asked": receipt["asked"],
        "Began": receipt["began"],
        "Ended": receipt["ended"],
        "Result": describe.result_in_words(receipt),
    }
