"""Spellings: PCI addresses, resource names and the names made from them."""

import re
import zlib
from datetime import UTC, datetime

PROGRAM = "vfio-device-plugin"
DOMAIN = "vfio.local"
MAX_ATTRIBUTE = 64
"""A DRA attribute holds that many bytes of text."""
SELFTEST = "vfio-selftest"
"""What the process of that command calls itself."""
OWN_COMMANDS = SELFTEST, PROGRAM, PROGRAM[:15]
"""The names of our processes. The kernel cuts a name at 15 bytes."""

# Intel VMD numbers its domains from 0x10000, so a domain may have more than four digits.
ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[01][0-9a-f]\.[0-7]")
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
PATH = re.compile(
    r"pci[0-9a-f]{4,8}:[0-9a-f]{2}(/[01][0-9a-f]\.[0-7]|/pci[0-9a-f:]+)+"
    r"(/virtfn\d+|/usb\d-[0-9.]+)?"
)
USB_PORT = re.compile(r"[1-9][0-9]{0,2}-[1-9][0-9]{0,2}(\.[1-9][0-9]{0,2}){0,6}")
PCIE_SERIAL = re.compile(r"[0-9a-f]{2}(-[0-9a-f]{2}){7}")
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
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
    return name if UUID.fullmatch(name) or USB_PORT.fullmatch(name) else parse_address(text)


def is_usb_port(device_id: str) -> bool:
    """Whether the ID is a USB device's. Most are PCI addresses, which the quick test rules out."""
    return ":" not in device_id and USB_PORT.fullmatch(device_id) is not None


def parse_path(text: str) -> str:
    path = text.strip().lower().strip("/")
    if len(path) > 256 or not PATH.fullmatch(path):
        raise ValueError(
            "expected a place as `list -o json` shows it, such as pci0000:00/01.1/00.0"
        )
    return path


def parse_namespace(text: str) -> str:
    if len(name := text.strip()) > 63 or not re.fullmatch(_DNS_LABEL, name):
        raise ValueError("expected a namespace: up to 63 lower-case letters, digits or '-'")
    return name


def parse_vfio_driver(text: str) -> str:
    name = text.strip().lower()
    if not re.fullmatch(r"([-\w]{1,64}[-_])?vfio[-_]pci", name, re.ASCII):
        raise ValueError("expected vfio-pci, or a variant of it such as mlx5_vfio_pci")
    return "vfio-pci" if name == "vfio_pci" else name


def address_order(device_id: str) -> tuple[int, str]:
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
    if len(prefix) > 244 or not re.fullmatch(rf"{_DNS_LABEL}(\.{_DNS_LABEL})*", prefix):
        raise ValueError("before the '/' must come a lower-case DNS name of at most 244 characters")
    if not re.fullmatch(_SHORT_NAME, short):
        raise ValueError(
            "after the '/' must come 1 to 63 letters, digits, '-', '_' or '.', "
            "with a letter or digit at each end"
        )
    return name


def variable(prefix: str, resource: str) -> str:
    """KubeVirt's rule. It keeps '-', so the result need not be a shell identifier."""
    return f"{prefix}_{resource.upper().replace('/', '_').replace('.', '_')}"


def device_class(resource: str, *, unretained: bool = False) -> str:
    """The chart names its DeviceClasses by the same rule."""
    stem = re.sub("[^a-z0-9]+", "-", resource.lower())[-200:].strip("-")
    return f"{stem}{'.unretained' * unretained}.{DOMAIN}"


def printable(text: str) -> str:
    """Escape what would let text from a user or a device forge a line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def digest(content: bytes) -> str:
    """To tell one configuration from another. It guards against no forgery."""
    return f"{zlib.crc32(content.strip()):08x}"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
