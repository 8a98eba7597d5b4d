"""USB devices on a simulated host, behind one controller."""

import os
import struct

CONTROLLER = "0000:00:14.0"
DONGLE, STICK = "0529:0001", "0781:5567"
SECURITY_KEY = "1050:0407"
CORAL_BEFORE_FIRMWARE, CORAL = "1a6e:089a", "18d1:9302"


def keyboard_files(port):
    """What the host's HID driver shows of a device that can type."""
    directory = f"{port}:1.0/hid/input/input5"
    return {
        f"{directory}/capabilities/key": "7 fffffffffffffffe",
        f"{directory}/event5/dev": "13:69",
    }


def disk_files(port):
    return {f"{port}:1.0/host0/block/sda/dev": "8:0", f"{port}:1.0/host0/block/sda/size": 8}


def plug(host, port, number, model=DONGLE, *, serial=None, kind=0xFF, bus_of=CONTROLLER, files=()):
    if not host.directory(bus_of).exists():
        host.add(bus_of, "8086:a36d", group=90, driver="xhci_hcd", pci_class="0c0330")
    bus = int(port.partition("-")[0])
    directory = host.directory(bus_of) / f"usb{bus}" / port
    vendor, product = model.split(":")
    shown = {"idVendor": vendor, "idProduct": product, "busnum": bus, "devnum": number}
    shown |= {"bDeviceClass": "09" if kind == 9 else "00", "product": "Thing", **dict(files)}
    for name, text in {**shown, **({"serial": serial} if serial else {})}.items():
        host.write(directory / name, text)
    interface = struct.pack("9B", 9, 4, 0, 0, 0, kind, 0, 0, 0)
    (directory / "descriptors").write_bytes(bytes([18, 1, *[0] * 16, 9, 2, *[0] * 7]) + interface)
    host.write(node(host, bus, number), "")
    (links := host.root / "sys/bus/usb/devices").mkdir(parents=True, exist_ok=True)
    (links / port).symlink_to(os.path.relpath(directory, links))
    return directory


def unplug(host, port):
    link = host.root / "sys/bus/usb/devices" / port
    directory = link.resolve()
    link.unlink()
    directory.rename(host.root.parent / f"unplugged-{directory.stat().st_ino}")


def node(host, bus, number):
    return host.root / f"dev/bus/usb/{bus:03}/{number:03}"
