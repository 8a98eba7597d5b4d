"""What the reporting commands look at: this host, or a snapshot of another."""

import os
import tempfile

import click
from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.config.errors import ConfigError
from deviceplugin.core.picture import Picture, Standing
from deviceplugin.core.survey import Survey
from deviceplugin.host import pciids
from deviceplugin.host.paths import Paths
from deviceplugin.node import oneshot
from deviceplugin.node.settings import Settings


class Scene(Struct, frozen=True):
    paths: Paths
    picture: Picture
    survey: Survey

    def standings(self, *, everything: bool = False) -> list[Standing]:
        devices = self.picture.inventory.devices.values()
        return [self.picture.standing(d) for d in devices if everything or self.picture.concerns(d)]

    def models(self) -> dict[str, str | None]:
        devices = self.picture.inventory.devices.values()
        found = pciids.names(self.paths, (device.pci_id for device in devices))
        return {device.id: pciids.model(device, found) for device in devices}


def look(settings: Settings) -> Scene:
    config, paths, survey = settings.load_config(), settings.paths, None
    if not os.path.isdir(paths.host_root):
        from deviceplugin.host import archive

        scratch = tempfile.TemporaryDirectory(prefix="vfio-snapshot-")
        root = click.get_current_context().with_resource(scratch)
        try:
            survey = archive.unpack(paths.host_root, root)
        except archive.SnapshotError as error:
            raise ConfigError(str(error)) from error
        paths = replace(paths, host_root=root, state_dir=f"{root}/state")
    host = oneshot.read_inventory(paths, config)
    survey = survey or oneshot.look_around(paths, config, host)
    return Scene(paths, oneshot.picture(host, config, survey.usage), survey)
