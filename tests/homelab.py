"""The host of docs/homelab.md: a small box whose devices are all still on the host's drivers."""

import re

from tests import usb

GPU, AUDIO, SATA = "0000:01:00.0", "0000:01:00.1", "0000:03:00.0"
BOOT_DRIVE, NIC = "0000:02:00.0", "0000:04:00.0"
ZIGBEE, KEYBOARD = "1-2", "1-3"
ZIGBEE_ID, ZIGBEE_SERIAL = "10c4:ea60", "9a1c7e52"

_PCI_IDS = """\
10de  NVIDIA
\t2504  GA106 [GeForce RTX 3060]
\t228e  GA106 High Definition Audio Controller
144d  Samsung
\ta808  NVMe SSD Controller PM981
1b21  ASMedia
\t1166  ASM1166 Serial ATA Controller
8086  Intel
\t15f3  Ethernet Controller I225-V
\ta36d  USB 3.1 xHCI Host Controller
"""


def build(host):
    """Plugs in one GPU, a SATA controller and a Zigbee stick, and what the host needs itself."""
    host.write("usr/share/misc/pci.ids", _PCI_IDS)
    host.write("proc/swaps", "")

    def add(address, pci_id, pci_class, driver, group, attributes=None):
        port = f"00:{group:02x}.0"
        host.add(
            address,
            pci_id,
            pci_class=pci_class,
            driver=driver,
            group=group,
            under=[port],
            attributes=attributes,
        )

    add(GPU, "10de:2504", "030000", "nouveau", 1, {"boot_vga": 1})
    add(AUDIO, "10de:228e", "040300", "snd_hda_intel", 1)
    add(SATA, "1b21:1166", "010601", "ahci", 3)

    disk = {"nvme/nvme0/nvme0n1/dev": "259:0", "nvme/nvme0/nvme0n1/size": 1}
    add(BOOT_DRIVE, "144d:a808", "010802", "nvme", 2, {**disk, "nvme/nvme0/serial": "S4EWNX0R"})
    host.write("proc/1/mountinfo", "30 1 259:0 / / rw - ext4 /dev/nvme0n1 rw")
    add(NIC, "8086:15f3", "020000", "igc", 4, {"net/enp4s0/flags": "0x1003"})
    host.write("proc/1/net/route", "enp4s0\t00000000")

    stick = {"product": "Zigbee Dongle"}
    usb.plug(host, ZIGBEE, 4, ZIGBEE_ID, serial=ZIGBEE_SERIAL, files=stick)
    keys = {"product": "Keyboard", **usb.keyboard_files(KEYBOARD)}
    usb.plug(host, KEYBOARD, 5, "046d:c31c", kind=3, files=keys)


def uncommented(text):
    """A file from `init` in which every entry has been chosen."""
    return re.sub("^( *)# ", r"\1", text, flags=re.MULTILINE)
