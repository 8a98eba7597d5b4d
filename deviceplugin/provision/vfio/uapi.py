"""The ioctls of VFIO and iommufd that we use, named as in linux/vfio.h and linux/iommufd.h.

Each structure begins with its own size, which tells the kernel how many fields the caller knows of.
So a structure here may end before the fields that later kernels have added.
"""

import ctypes
import fcntl
from collections.abc import Sequence
from ctypes import c_int32, c_uint32, c_uint64
from typing import Any, ClassVar

_Fields = Sequence[tuple[str, Any]]

_IOCTL_TYPE = ord(";") << 8
"""The upper byte of a request, for both VFIO and iommufd."""
_VFIO_BASE = _IOCTL_TYPE | 100
_IOMMUFD_BASE = _IOCTL_TYPE | 0x80

VFIO_SET_IOMMU = _VFIO_BASE + 2
VFIO_GROUP_GET_STATUS = _VFIO_BASE + 3
VFIO_GROUP_SET_CONTAINER = _VFIO_BASE + 4
VFIO_GROUP_GET_DEVICE_FD = _VFIO_BASE + 6
VFIO_DEVICE_GET_INFO = _VFIO_BASE + 7
VFIO_DEVICE_GET_REGION_INFO = _VFIO_BASE + 8
VFIO_DEVICE_GET_IRQ_INFO = _VFIO_BASE + 9
VFIO_DEVICE_SET_IRQS = _VFIO_BASE + 10
VFIO_IOMMU_MAP_DMA = _VFIO_BASE + 13
VFIO_DEVICE_BIND_IOMMUFD = _VFIO_BASE + 18
VFIO_DEVICE_ATTACH_IOMMUFD_PT = _VFIO_BASE + 19
IOMMU_IOAS_ALLOC = _IOMMUFD_BASE + 1
IOMMU_IOAS_MAP = _IOMMUFD_BASE + 5

VFIO_TYPE1V2_IOMMU = 3
VFIO_GROUP_FLAGS_VIABLE = 1 << 0
VFIO_DMA_MAP_FLAG_READ = 1 << 0
VFIO_DMA_MAP_FLAG_WRITE = 1 << 1
IOMMU_IOAS_MAP_WRITEABLE = 1 << 1
IOMMU_IOAS_MAP_READABLE = 1 << 2

VFIO_PCI_BAR0_REGION_INDEX = 0
VFIO_PCI_BAR5_REGION_INDEX = 5
VFIO_PCI_CONFIG_REGION_INDEX = 7
VFIO_REGION_INFO_FLAG_MMAP = 1 << 2

VFIO_PCI_INTX_IRQ_INDEX = 0
VFIO_PCI_MSI_IRQ_INDEX = 1
VFIO_PCI_MSIX_IRQ_INDEX = 2
VFIO_IRQ_SET_DATA_NONE = 1 << 0
VFIO_IRQ_SET_DATA_EVENTFD = 1 << 2
VFIO_IRQ_SET_ACTION_TRIGGER = 1 << 5


class IoctlArgument(ctypes.Structure):
    """The field with which every structure begins. linux/iommufd.h calls it `size`.

    A subclass's fields follow those of its base class. A field that is not given is 0.
    """

    _fields_: ClassVar[_Fields] = (("argsz", c_uint32),)


def ioctl(descriptor: int, request: int, argument: IoctlArgument) -> None:
    """Makes one request. The kernel writes its answer into the fields of `argument`."""
    argument.argsz = ctypes.sizeof(argument)
    fcntl.ioctl(descriptor, request, argument)


class VfioGroupStatus(IoctlArgument):
    """Asks whether a group is viable: whether none of its members is on a host driver."""

    _fields_ = (("flags", c_uint32),)


class VfioIommuType1DmaMap(IoctlArgument):
    """Lets a container's devices reach our memory at `vaddr`, under the address `iova`."""

    _fields_ = (
        ("flags", c_uint32),
        ("vaddr", c_uint64),
        ("iova", c_uint64),
        ("size", c_uint64),
    )


class VfioDeviceInfo(IoctlArgument):
    """Asks how many regions, and how many kinds of interrupt, a device has."""

    _fields_ = (
        ("flags", c_uint32),
        ("num_regions", c_uint32),
        ("num_irqs", c_uint32),
    )


class VfioRegionInfo(IoctlArgument):
    """Asks how large a region is, and at which `offset` of the device's descriptor it lies."""

    _fields_ = (
        ("flags", c_uint32),
        ("index", c_uint32),
        ("cap_offset", c_uint32),
        ("size", c_uint64),
        ("offset", c_uint64),
    )


class VfioIrqInfo(IoctlArgument):
    """Asks how many interrupts a device has of the kind `index`."""

    _fields_ = (
        ("flags", c_uint32),
        ("index", c_uint32),
        ("count", c_uint32),
    )


class VfioIrqSet(IoctlArgument):
    """Sets up `count` interrupts of the kind `index`. A count of 0 turns that kind off."""

    _fields_: ClassVar[_Fields] = (
        ("flags", c_uint32),
        ("index", c_uint32),
        ("start", c_uint32),
        ("count", c_uint32),
    )


class VfioIrqSetWithEventfd(VfioIrqSet):
    """A `vfio_irq_set` whose trailing `data` is one eventfd, which the interrupt signals."""

    _fields_ = (("data", c_int32),)


class VfioDeviceBindIommufd(IoctlArgument):
    """Ties a device's cdev to an open iommufd."""

    _fields_ = (
        ("flags", c_uint32),
        ("iommufd", c_int32),
        ("out_devid", c_uint32),
    )


class VfioDeviceAttachIommufdPt(IoctlArgument):
    """Puts a device into the I/O address space `pt_id`."""

    _fields_ = (
        ("flags", c_uint32),
        ("pt_id", c_uint32),
    )


class IommuIoasAlloc(IoctlArgument):
    """Makes an I/O address space (IOAS)."""

    _fields_ = (
        ("flags", c_uint32),
        ("out_ioas_id", c_uint32),
    )


class IommuIoasMap(IoctlArgument):
    """Maps our memory at `user_va` into an I/O address space. The kernel chooses the `iova`."""

    _fields_ = (
        ("flags", c_uint32),
        ("ioas_id", c_uint32),
        ("reserved", c_uint32),
        ("user_va", c_uint64),
        ("length", c_uint64),
        ("iova", c_uint64),
    )
