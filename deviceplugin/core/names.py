"""How things are spelled: device IDs, resource names, and the names that are made from them.

Each `parse_…` function takes what a person has typed and returns our one spelling of it. If the
text will not do, it raises ValueError with words for that person.
"""

import re
import zlib
from datetime import UTC, datetime

PROGRAM = "vfio-device-plugin"
DOMAIN = "vfio.local"
"""The name of our DRA driver, and the domain of the resources that we name ourselves."""
MAX_ATTRIBUTE = 64
"""A DRA attribute holds this many bytes of text."""
MAX_LABEL = 63
"""The longest namespace, and the longest part of a resource's name after the slash."""
_MAX_RESOURCE_DOMAIN = 244
"""A DNS name may have 253 characters, and Kubernetes puts `requests.` before this one."""
_MAX_CLASS_STEM = 200
_MAX_PATH = 256
_MAX_PROCESS_NAME = 15
"""The kernel cuts the name of a process at this many bytes."""
SELFTEST = "vfio-selftest"
"""The name that the process of `selftest` gives itself."""
OWN_COMMANDS = SELFTEST, PROGRAM, PROGRAM[:_MAX_PROCESS_NAME]
"""The names of our processes."""

# Intel VMD numbers its domains from 0x10000, so a domain may have more than four digits.
ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[01][0-9a-f]\.[0-7]")
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
PATH = re.compile(
    r"pci[0-9a-f]{4,8}:[0-9a-f]{2}(/[01][0-9a-f]\.[0-7]|/pci[0-9a-f:]+)+"
    r"(/virtfn\d+|/usb\d-[0-9.]+)?"
)
"""A device's place, as `Device.path` spells it."""
USB_PORT = re.compile(r"[1-9][0-9]{0,2}-[1-9][0-9]{0,2}(\.[1-9][0-9]{0,2}){0,6}")
"""A USB device's name in sysfs: its bus, and the ports on the way to it, as in `1-2.3`."""
PCIE_SERIAL = re.compile(r"[0-9a-f]{2}(-[0-9a-f]{2}){7}")
"""A card's Device Serial Number, as `lspci` spells it."""
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DNS_NAME = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*"
_SHORT_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"


def parse_address(text: str) -> str:
    """Spell a PCI address as sysfs does, whatever its case and with or without domain or 0x."""
    address = re.sub(r"\b0x", "", text.strip().lower())
    if address.count(":") == 1:
        address = "0000:" + address
    if not ADDRESS.fullmatch(address):
        raise ValueError("expected a PCI address such as 0000:3b:00.0")
    domain, _, rest = address.partition(":")
    return f"{int(domain, 16):04x}:{rest}"  # nvidia-smi pads the domain to eight digits


def parse_device_id(text: str) -> str:
    """A PCI address, the UUID of a mediated device, or a USB port."""
    name = text.strip().lower()
    if UUID.fullmatch(name) or USB_PORT.fullmatch(name):
        return name
    try:
        return parse_address(text)
    except ValueError as error:
        raise ValueError(f"{error}, a USB port such as 1-2.3, or an mdev's UUID") from None


def is_device_id(text: str) -> bool:
    """Whether the text is a device's ID, in our spelling."""
    return any(pattern.fullmatch(text) for pattern in (ADDRESS, UUID, USB_PORT))


def is_usb_port(device_id: str) -> bool:
    """Whether the ID is a USB device's. Most are PCI addresses, which the quick test rules out."""
    return ":" not in device_id and USB_PORT.fullmatch(device_id) is not None


def parse_path(text: str) -> str:
    path = text.strip().lower().strip("/")
    if len(path) > _MAX_PATH or not PATH.fullmatch(path):
        raise ValueError(
            "expected a place as `list -o json` shows it, such as pci0000:00/01.1/00.0"
        )
    return path


def parse_namespace(text: str) -> str:
    name = text.strip()
    if len(name) > MAX_LABEL or not re.fullmatch(_DNS_LABEL, name):
        raise ValueError("expected a namespace: up to 63 lower-case letters, digits or '-'")
    return name


def parse_vfio_driver(text: str) -> str:
    """The name of vfio-pci, or of one of its variant drivers."""
    name = text.strip().lower()
    if not re.fullmatch(r"([-\w]{1,64}[-_])?vfio[-_]pci", name, re.ASCII):
        raise ValueError("expected vfio-pci, or a variant of it such as mlx5_vfio_pci")
    return "vfio-pci" if name == "vfio_pci" else name


def address_order(device_id: str) -> tuple[int, str]:
    """A key that sorts addresses by number, although their domains differ in length."""
    return len(device_id), device_id


def slot_of(address: str) -> str:
    """The address without its function, which all functions of one card share."""
    return address.rpartition(".")[0]


def parse_resource_name(text: str) -> str:
    """Accept what Kubernetes accepts as the name of an extended resource."""
    name = text.strip()
    prefix, slash, short = name.partition("/")
    if not slash:
        raise ValueError("a resource name needs a domain, as in example.com/gpu")
    if "kubernetes.io/" in name or name.startswith("requests."):
        raise ValueError("Kubernetes reserves names with 'kubernetes.io/' or 'requests.'")
    if len(prefix) > _MAX_RESOURCE_DOMAIN or not re.fullmatch(_DNS_NAME, prefix):
        raise ValueError("before the '/' must come a lower-case DNS name of at most 244 characters")
    if not re.fullmatch(_SHORT_NAME, short):
        raise ValueError(
            "after the '/' must come 1 to 63 letters, digits, '-', '_' or '.', "
            "with a letter or digit at each end"
        )
    return name


def variable(prefix: str, resource: str) -> str:
    """The name of the environment variable in which KubeVirt looks for a resource's devices.

    KubeVirt's rule keeps '-', so the result need not be a shell identifier.
    """
    return f"{prefix}_{resource.upper().replace('/', '_').replace('.', '_')}"


def device_class(resource: str, *, unretained: bool = False) -> str:
    """The name of a resource's DeviceClass. The chart names its classes by the same rule."""
    stem = re.sub("[^a-z0-9]+", "-", resource.lower())[-_MAX_CLASS_STEM:].strip("-")
    return f"{stem}.unretained.{DOMAIN}" if unretained else f"{stem}.{DOMAIN}"


def printable(text: str) -> str:
    """Escape what would let text from a user or a device forge a line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def digest(content: bytes) -> str:
    """A short checksum that tells one configuration from another. It does not stop forgery."""
    return f"{zlib.crc32(content.strip()):08x}"


def timestamp(seconds: float) -> str:
    """A Unix time as RFC 3339 text, in UTC."""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def vm_of_launcher(pod_name: str) -> str | None:
    """The name of the VM that KubeVirt runs in a pod of this name, if the name has all of it.

    The API server cuts a generated name to 63 characters, of which the last five are random.
    """
    found = re.fullmatch("virt-launcher-([a-z0-9][-.a-z0-9]{0,41})-[a-z0-9]{5}", pod_name)
    return found[1] if found else None
