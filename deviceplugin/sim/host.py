"""A directory tree that looks as a host's sys/ and dev/ do, changed as a kernel would change it."""

import os
import shutil
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from uuid import uuid4

from deviceplugin.core import names
from deviceplugin.host.io.files import integer, link_name


class Host:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.cdevs = False
        """Whether the kernel makes /dev/vfio/devices/vfioN for what is bound from now on."""
        self._next_index = 0
        for path in "bus/pci/devices", "bus/pci/drivers/vfio-pci", "kernel/iommu_groups":
            (root / "sys" / path).mkdir(parents=True, exist_ok=True)
        self.write("sys/bus/pci/drivers_probe", "")
        self.write("dev/vfio/vfio", "")
        self.write("sys/fs/cgroup/cgroup.controllers", "cpu memory")

    def write(self, path: str | Path, text: object) -> None:
        """Readers never see it half written, as in sysfs."""
        target = self.root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            (new := self.root / f"next-{threading.get_ident()}").write_text(f"{text}\n")
            new.rename(target)
        else:
            target.write_text(f"{text}\n")

    def directory(self, device_id: str) -> Path:
        bus = "mdev" if names.UUID.fullmatch(device_id) else "pci"
        return (self.root / f"sys/bus/{bus}/devices/{device_id}").resolve()

    def set(self, device_id: str, attribute: str, text: object) -> None:
        self.write(self.directory(device_id) / attribute, text)

    def group(self, device_id: str) -> int | None:
        return integer(link_name(f"{self.directory(device_id)}/iommu_group"))

    def driver(self, device_id: str) -> str | None:
        return link_name(f"{self.directory(device_id)}/driver")

    def node(self, group: int | None) -> Path:
        return self.root / f"dev/vfio/{group}"

    def add(
        self,
        address: str,
        pci_id: str = "10de:2236",
        *,
        group: int | None,
        driver: str | None = "vfio-pci",
        pci_class: str = "030200",
        numa: int = -1,
        under: Sequence[str] = (),
        attributes: Mapping[str, object] | None = None,
    ) -> str:
        """`under` has the bridges above it, from the root port down. Returns the full address."""
        address = names.parse_address(address)
        bridges = [names.parse_address(bridge) for bridge in under]
        root_complex = "pci" + (bridges[0] if bridges else address).rpartition(":")[0]
        directory = self.root.joinpath("sys/devices", root_complex, *bridges, address)
        vendor, device = pci_id.split(":")
        standard = {
            "vendor": f"0x{vendor}",
            "device": f"0x{device}",
            "subsystem_vendor": f"0x{vendor}",
            "subsystem_device": "0x0000",
            "class": f"0x{pci_class}",
            "numa_node": numa,
            "enable": 0,
            "driver_override": "(null)",
            "power_state": "D3hot",
            "reset_method": "flr",
            "reset": "",
            "config": "",
            "aer_dev_fatal": "TOTAL_ERR_FATAL 0",
        }
        for name, text in {**standard, **(attributes or {})}.items():
            self.write(directory / name, text)
        self._join(directory, group)
        _link(self.root / "sys/bus/pci/devices" / address, directory)
        self.bind(address, driver)
        return address

    def add_vf(
        self, parent: str, index: int, address: str, *, group: int, driver: str | None = "vfio-pci"
    ) -> str:
        pf = self.directory(parent)

        def inherited(name: str) -> str:
            return (pf / name).read_text().strip().removeprefix("0x")

        address = self.add(
            address,
            f"{inherited('vendor')}:{inherited('device')}",
            group=group,
            driver=None,
            pci_class=inherited("class"),
            numa=int(inherited("numa_node")),
            under=[part for part in pf.parent.parts if names.ADDRESS.fullmatch(part)],
        )
        _link(pf / f"virtfn{index}", self.directory(address))
        _link(self.directory(address) / "physfn", pf)
        self.set(parent, "sriov_numvfs", len(list(pf.glob("virtfn*"))))
        self.bind(address, driver)
        return address

    def add_mdev(self, uuid: str, parent: str, kind: str, name: str, *, group: int) -> str:
        described = self.directory(parent) / "mdev_supported_types" / kind
        self.write(described / "name", name)
        self.write(described / "device_api", "vfio-pci")
        directory = self.directory(parent) / uuid
        _link(directory / "mdev_type", described)
        _link(directory / "driver", self.root / "sys/bus/mdev/drivers/vendor-vgpu")
        self._join(directory, group)
        _link(self.root / "sys/bus/mdev/devices" / uuid, directory)
        self.node(group).touch()
        return uuid

    def bind(self, address: str, driver: str | None, *, vfio: bool | None = None) -> None:
        """`vfio` says whether the driver registers with VFIO, where its name does not."""
        directory, group = self.directory(address), self.group(address)
        if (directory / "driver").is_symlink():
            self._discard(directory / "driver")
            shutil.rmtree(directory / "nvme", ignore_errors=True)
        for registered in directory.glob("vfio-dev/*"):
            shutil.rmtree(registered.parent)
            (self.root / "dev/vfio/devices" / registered.name).unlink(missing_ok=True)
        if driver:
            drivers = self.root / "sys/bus/pci/drivers"
            if not (drivers / driver / "unbind").exists():
                self.write(drivers / driver / "unbind", "")
            _link(directory / "driver", drivers / driver)
        if vfio or (vfio is None and "vfio" in (driver or "")):
            name = f"vfio{self._next_index}"
            self._next_index += 1
            (directory / "vfio-dev" / name).mkdir(parents=True)
            if self.cdevs:
                self.write(directory / "vfio-dev" / name / "dev", "511:0")
                self.write("dev/iommu", "")
                self.write(f"dev/vfio/devices/{name}", "")
        self._update_node(group)

    def remove(self, device_id: str) -> None:
        directory, group = self.directory(device_id), self.group(device_id)
        for link in (
            self.root / f"sys/bus/pci/devices/{device_id}",
            self.root / f"sys/bus/mdev/devices/{device_id}",
            self.root / f"sys/kernel/iommu_groups/{group}/devices/{device_id}",
            *(vf for vf in directory.glob("physfn/virtfn*") if vf.resolve() == directory),
        ):
            link.unlink(missing_ok=True)
        self._discard(directory)
        self._update_node(group)

    def _discard(self, path: Path) -> None:
        """It is kept, since sysfs does not use an inode's number again."""
        (kept := self.root.parent / "removed").mkdir(exist_ok=True)
        path.rename(kept / str(path.lstat().st_ino))

    def renumber(self, old: int, new: int) -> None:
        """As a reboot, or a hot-plug, may."""
        groups = self.root / "sys/kernel/iommu_groups"
        for member in (groups / f"{old}/devices").iterdir():
            directory = member.resolve()
            member.unlink()
            (directory / "iommu_group").unlink()
            self._join(directory, new)
        self._update_node(old)
        self._update_node(new)

    def reboot(self) -> None:
        self.write("proc/sys/kernel/random/boot_id", uuid4())

    def start_pod(self, uid: str, *pids: int) -> None:
        cgroup = f"sys/fs/cgroup/kubepods/burstable/pod{uid}"
        self.write(f"{cgroup}/container/cgroup.procs", "\n".join(map(str, pids)))
        self.write(f"{cgroup}/cgroup.events", "populated 1\nfrozen 0")

    def empty_pod(self, uid: str) -> None:
        """Its cgroup has no process: before its sandbox, or on CRI-O between its containers."""
        cgroup = f"sys/fs/cgroup/kubepods/burstable/pod{uid}"
        shutil.rmtree(self.root / cgroup / "container", ignore_errors=True)
        self.write(f"{cgroup}/cgroup.events", "populated 0\nfrozen 0")

    def end_pod(self, uid: str) -> None:
        shutil.rmtree(self.root / f"sys/fs/cgroup/kubepods/burstable/pod{uid}")

    def _join(self, directory: Path, group: int | None) -> None:
        if group is not None:
            home = self.root / f"sys/kernel/iommu_groups/{group}"
            _link(home / "devices" / directory.name, directory)
            _link(directory / "iommu_group", home)

    def _update_node(self, group: int | None) -> None:
        """It is there as soon as one member is bound, whether or not the group is viable."""
        if not any(self.root.glob(f"sys/kernel/iommu_groups/{group}/devices/*/vfio-dev")):
            self.node(group).unlink(missing_ok=True)
        elif not self.node(group).exists():
            self.node(group).touch()


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(os.path.relpath(target, link.parent))
