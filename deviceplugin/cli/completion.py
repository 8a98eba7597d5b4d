"""Completion of `vfio-device-plugin` in a shell. click does most of it.

This module adds the devices' IDs, and mends click's script for bash. bash splits words at each
colon, so that script takes `0000:3b` for three words and can complete no PCI address.
"""

import os
from contextlib import suppress

import click
from click.shell_completion import BashComplete, add_completion_class, split_arg_string

from deviceplugin.core import names
from deviceplugin.core.reasons import Refused
from deviceplugin.host.io.files import entries
from deviceplugin.host.io.paths import MDEV_DEVICES, PCI_DEVICES, USB_DEVICES, Paths
from deviceplugin.store import directory
from deviceplugin.store.documents import SeenDevices

_BASH_SCRIPT = """\
%(complete_func)s() {
    local line=${COMP_LINE:0:COMP_POINT} kind value
    local word=${line##*[[:space:]]}
    # bash replaces only $2, which is the part of the word after its last colon.
    local kept=${word%%"$2"}
    COMPREPLY=()
    while IFS=, read -r kind value; do
        case $kind in
            dir) compopt -o dirnames ;;
            file) compopt -o default ;;
            plain) COMPREPLY+=("${value#"$kept"}") ;;
        esac
    done < <(env COMP_LINE="$line" %(complete_var)s=bash_complete "$1")
}
complete -o nosort -F %(complete_func)s %(prog_name)s
"""
_CURSOR = "\0"
"""Marks the end of the line, so that a word which has yet to be begun is a word too."""


class _WholeWordsBash(BashComplete):
    """Completion for bash that splits the line itself, at spaces only."""

    source_template = _BASH_SCRIPT

    def get_completion_args(self) -> tuple[list[str], str]:
        line = os.environ.get("COMP_LINE")
        if line is None:  # click's own script, which a user may have saved
            return super().get_completion_args()
        words = split_arg_string(line + _CURSOR)
        return words[1:-1], words[-1].removesuffix(_CURSOR)


def mend_bash() -> None:
    """Has click use our script for bash."""
    add_completion_class(_WholeWordsBash)


def pci_addresses(context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    """The host's PCI addresses that begin with what was typed."""
    return _beginning_with(typed, _listed(context, PCI_DEVICES))


def device_ids(context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    """The host's PCI addresses, mdevs' UUIDs and USB ports that begin with what was typed."""
    # The bus also lists root hubs and interfaces, which are not devices of ours.
    ports = filter(names.is_usb_port, _listed(context, USB_DEVICES))
    found = [*_listed(context, PCI_DEVICES), *_listed(context, MDEV_DEVICES), *ports]
    found += _seen(context) - set(found)
    return _beginning_with(typed, found)


def _seen(context: click.Context) -> set[str]:
    """The IDs of the devices that `serve` has seen, of which some may be absent."""
    state_dir = context.params.get("state_dir") or directory.DEFAULT
    with suppress(Refused):
        if seen := directory.read_if_whole(f"{state_dir}/{SeenDevices.FILE}", SeenDevices):
            return set(seen.devices)
    return set()


def _listed(context: click.Context, bus: str) -> list[str]:
    paths = Paths(context.params.get("host_root") or "/")
    return list(entries(paths.host(bus)))


def _beginning_with(typed: str, ids: list[str]) -> list[str]:
    return sorted(device_id for device_id in ids if device_id.startswith(typed.lower()))
