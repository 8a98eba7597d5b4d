"""The types of mediated devices, spelled as KubeVirt has to be told of them.

Sysfs gives a type a name, such as `GRID T4-2Q`, and a directory, such as `nvidia-231`. KubeVirt
takes either, but unlike our selectors it heeds the case of letters. So a spelling that selects a
type in our configuration may still not name it for KubeVirt.
"""

from deviceplugin.core.devices.device import MdevType
from deviceplugin.core.selection.resources import Resource
from deviceplugin.kubevirt.supply import Supply

_NVIDIA_PREFIXES = ("grid_", "nvidia_")


def as_compared(spelling: str) -> str:
    """A type's spelling in the form in which KubeVirt compares it."""
    return spelling.replace(" ", "_").strip()


def spellings(mdev_type: MdevType) -> list[str]:
    """The spellings that sysfs has for a type: its name, if it has one, and then its directory."""
    return [text for text in (mdev_type.name, mdev_type.directory) if text]


def present(supply: Supply, resource_name: str) -> set[MdevType]:
    """The types of the mediated devices that the nodes are known to have of a resource."""
    return {device.mdev for device in supply.devices(resource_name) if device.mdev}


def configured(resource: Resource) -> set[str]:
    """The spellings that the configuration gives for a resource's types.

    NVIDIA's names are nearly all in upper case. So for one that was typed in lower case, the upper
    case is added.
    """
    found = set(resource.mdev_types)
    for typed in resource.mdev_types:
        if typed.islower() and as_compared(typed).startswith(_NVIDIA_PREFIXES):
            found.add(typed.upper())
    return found


def not_configured(supply: Supply, resource: Resource) -> set[str]:
    """A resource's present types that the configuration does not spell as KubeVirt would."""
    known = set(map(as_compared, configured(resource)))
    missing = set()
    for mdev_type in present(supply, resource.name):
        in_sysfs = spellings(mdev_type)
        if known.isdisjoint(map(as_compared, in_sysfs)):
            missing.add(in_sysfs[0])
    return missing
