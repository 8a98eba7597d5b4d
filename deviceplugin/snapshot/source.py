"""What the reporting commands look at: this host, or a snapshot of another."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from deviceplugin.config.errors import ConfigError
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.host.machine import SimulatedMachine
from deviceplugin.look import facts
from deviceplugin.look.settings import Settings
from deviceplugin.snapshot import archive
from deviceplugin.store.directory import Store


@contextmanager
def host_or_snapshot(settings: Settings, *, as_served: bool) -> Iterator[HostFacts]:
    """A look at `--host-root`, which is either a directory or a snapshot's file.

    A snapshot stays unpacked for as long as the context lasts, since details are read on demand.
    With `as_served`, a look at a host uses the last good configuration if the file is broken.
    """
    if os.path.isdir(settings.machine.host_root):
        seen = facts.look(settings, as_served=as_served)
        yield replace(seen, broken_config=seen.broken_config or settings.refusal_by_serve())
        return
    with tempfile.TemporaryDirectory(prefix="vfio-snapshot-") as root:
        try:
            scan = archive.unpack(settings.machine.host_root, root)
        except archive.SnapshotError as error:
            raise ConfigError(str(error)) from error
        copy = SimulatedMachine(root, settings.machine.kubelet_dir)
        of_copy = replace(settings, machine=copy, store=Store(f"{root}/state", copy))
        yield facts.of_snapshot(of_copy, scan)
