"""What the reporting commands look at: this host, or a snapshot of another."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from deviceplugin.config.errors import ConfigError
from deviceplugin.core.hostfacts import HostFacts
from deviceplugin.node import oneshot
from deviceplugin.node.settings import Settings
from deviceplugin.snapshot import archive


@contextmanager
def host_or_snapshot(settings: Settings, *, as_served: bool) -> Iterator[HostFacts]:
    if os.path.isdir(settings.paths.host_root):
        yield oneshot.look(settings, as_served=as_served)
        return
    with tempfile.TemporaryDirectory(prefix="vfio-snapshot-") as root:
        try:
            scan = archive.unpack(settings.paths.host_root, root)
        except archive.SnapshotError as error:
            raise ConfigError(str(error)) from error
        paths = replace(settings.paths, host_root=root, state_dir=f"{root}/state")
        yield oneshot.look(replace(settings, paths=paths), scan)
