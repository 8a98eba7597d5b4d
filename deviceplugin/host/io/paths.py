"""Where the kernel's and kubelet's files are.

The constants are paths as the host sees them. `Paths.host` turns one into a path that we can open.
"""

import zlib

from msgspec import Struct

PCI_DEVICES = "/sys/bus/pci/devices"
MDEV_DEVICES = "/sys/bus/mdev/devices"
USB_DEVICES = "/sys/bus/usb/devices"
DRIVERS = "/sys/bus/pci/drivers"
SLOTS = "/sys/bus/pci/slots"
BOOT_ID = "/proc/sys/kernel/random/boot_id"
GROUPS = "/sys/kernel/iommu_groups"


class Paths(Struct, frozen=True):
    """Where this process finds the host's root and kubelet's directory."""

    host_root: str = "/"
    kubelet_dir: str = "/var/lib/kubelet"

    def host(self, path: str) -> str:
        """Where the host's `path` is to be found from here."""
        return self.host_root.rstrip("/") + path

    @property
    def group_nodes(self) -> str:
        """The directory with the device node of each IOMMU group."""
        return self.host("/dev/vfio")

    @property
    def cdev_nodes(self) -> str:
        """The directory with each device's own node, on kernels that have those."""
        return self.host("/dev/vfio/devices")

    @property
    def device_plugins(self) -> str:
        """The directory with each device plugin's socket, kubelet's own, and its checkpoint."""
        return f"{self.kubelet_dir}/device-plugins"

    @property
    def kubelet_socket(self) -> str:
        """The socket at which a device plugin registers."""
        return f"{self.device_plugins}/kubelet.sock"

    @property
    def checkpoint(self) -> str:
        return f"{self.device_plugins}/kubelet_internal_checkpoint"

    @property
    def pod_resources_socket(self) -> str:
        return f"{self.kubelet_dir}/pod-resources/kubelet.sock"


def socket_prefix(resource: str) -> str:
    """How the names of our sockets for this resource begin.

    The prefix has a hash, since the resource's own name may be too long for a socket's path.
    """
    return f"vfio-{zlib.crc32(resource.encode()):08x}-"
