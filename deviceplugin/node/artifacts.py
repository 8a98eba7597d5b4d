"""The files through which others learn of our devices: CDI specs and device-info files."""

from deviceplugin.core import reasons, viability
from deviceplugin.core.devices import Inventory
from deviceplugin.core.pools import Pools
from deviceplugin.core.reasons import Reason
from deviceplugin.core.resources import Api
from deviceplugin.host import cdi, devinfo
from deviceplugin.host.paths import Paths
from deviceplugin.node.tasks import ProblemLog

_NETWORK_CLASS = "02"


class Artifacts:
    """They stay when we exit, since containers restart while we are away."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._described: set[tuple[str, str]] = set()
        self._problems = ProblemLog("device-info files are written again")

    def write(self, pools: Pools, inventory: Inventory) -> dict[str, Reason]:
        """Returns the resources whose containers could not be created without them."""
        served = [pool for pool in pools.values() if pool.resource.api is Api.DEVICE_PLUGIN]
        network_devices = {
            (pool.resource.name, device_id)
            for pool in served
            for device_id, offer in pool.offers.items()
            if offer.device.pci_class.startswith(_NETWORK_CLASS) and not offer.device.mdev
        }
        try:
            devinfo.publish(self._paths, network_devices, self._described)
            self._described = network_devices
            self._problems.report(None)
        except OSError as error:
            self._problems.report(reasons.unwritable(devinfo.DIRECTORY, error.strerror))

        nodes = {
            pool.resource.name: {
                device_id: viability.nodes_for(offer.device, inventory, pool.resource.interface)
                for device_id, offer in pool.offers.items()
                if offer.reason is None
            }
            for pool in served
            if pool.resource.cdi
        }
        return {
            resource: reasons.unwritable(f"the CDI spec in {cdi.DIRECTORY}", error.strerror)
            for resource, error in cdi.publish(self._paths, nodes).items()
        }
