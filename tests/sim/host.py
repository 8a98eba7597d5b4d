"""The demo's host, with VFs, mdevs, cdevs, changes of driver, reboots and the cgroups of pods."""

import shutil
import threading
from pathlib import Path
from uuid import uuid4

from deviceplugin.core import names
from deviceplugin.host.io.files import link_name
from deviceplugin.sim.host import DemoHost, make_link


class Host(DemoHost):
    """A simulated host, on which a test does what the kernel and the container runtime would do."""

    cdevs = False
    """Whether the kernel makes /dev/vfio/devices/vfioN for what is bound from now on."""

    def write(self, path: str | Path, text: object) -> None:
        """Writes a file. One that exists is replaced in one step, as sysfs shows no half value."""
        target = self.root / path
        if target.exists():
            replacement = self.root / f"next-{threading.get_ident()}"
            super().write(replacement, text)
            replacement.rename(target)
        else:
            super().write(target, text)

    def set(self, device_id: str, attribute: str, text: object) -> None:
        """Writes one of the device's files in sysfs."""
        self.write(self.directory(device_id) / attribute, text)

    def driver(self, device_id: str) -> str | None:
        return link_name(f"{self.directory(device_id)}/driver")

    def add_vf(
        self, parent: str, index: int, address: str, *, group: int, driver: str | None = "vfio-pci"
    ) -> str:
        """Adds a VF with its parent's IDs, class, NUMA node and bridges. Returns its address."""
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
        make_link(pf / f"virtfn{index}", self.directory(address))
        make_link(self.directory(address) / "physfn", pf)
        self.set(parent, "sriov_numvfs", len(list(pf.glob("virtfn*"))))
        self.bind(address, driver)
        return address

    def add_mdev(self, uuid: str, parent: str, kind: str, name: str, *, group: int) -> str:
        """Adds an mdev and returns its UUID. `kind` and `name` are its type's ID and name."""
        type_directory = self.directory(parent) / "mdev_supported_types" / kind
        self.write(type_directory / "name", name)
        self.write(type_directory / "device_api", "vfio-pci")
        directory = self.directory(parent) / uuid
        make_link(directory / "mdev_type", type_directory)
        make_link(directory / "driver", self.root / "sys/bus/mdev/drivers/vendor-vgpu")
        self._join_group(directory, group)
        make_link(self.root / "sys/bus/mdev/devices" / uuid, directory)
        self.node(group).touch()
        return uuid

    def bind(self, address: str, driver: str | None, *, vfio: bool = False) -> None:
        """Takes the device from its driver, if it has one, and puts it on this one.

        `vfio` is for a driver that registers with VFIO though it has no "vfio" in its name.
        """
        directory = self.directory(address)
        self._unbind(directory)
        super().bind(address, driver)
        if vfio:
            self._register_with_vfio(directory)
            self._update_node(self.group(address))

    def renumber(self, old: int, new: int) -> None:
        """Gives an IOMMU group another number, as a reboot or a hot-plug may."""
        for member in (self._group_directory(old) / "devices").iterdir():
            directory = member.resolve()
            member.unlink()
            (directory / "iommu_group").unlink()
            self._join_group(directory, new)
        self._update_node(old)
        self._update_node(new)

    def reboot(self) -> None:
        """Gives the host a new boot ID, and changes nothing else."""
        self.write("proc/sys/kernel/random/boot_id", uuid4())

    def start_pod(self, uid: str, *pids: int) -> None:
        """Makes the pod's cgroup, which counts as populated even if no PID is given."""
        cgroup = self._pod_cgroup(uid)
        self.write(cgroup / "container/cgroup.procs", "\n".join(map(str, pids)))
        self.write(cgroup / "cgroup.events", "populated 1\nfrozen 0")

    def empty_pod(self, uid: str) -> None:
        """Leaves the pod's cgroup empty, as before its sandbox, or on CRI-O between containers."""
        cgroup = self._pod_cgroup(uid)
        shutil.rmtree(cgroup / "container", ignore_errors=True)
        self.write(cgroup / "cgroup.events", "populated 0\nfrozen 0")

    def end_pod(self, uid: str) -> None:
        """Removes the pod's cgroup, as kubelet does once the pod has ended."""
        shutil.rmtree(self._pod_cgroup(uid))

    def _pod_cgroup(self, uid: str) -> Path:
        return self.root / f"sys/fs/cgroup/kubepods/burstable/pod{uid}"

    def _bus_link(self, device_id: str) -> Path:
        if names.UUID.fullmatch(device_id):
            return self.root / "sys/bus/mdev/devices" / device_id
        return super()._bus_link(device_id)

    def _links_to(self, device_id: str) -> list[Path]:
        directory = self.directory(device_id)
        from_pf = [link for link in directory.glob("physfn/virtfn*") if link.resolve() == directory]
        return [*super()._links_to(device_id), *from_pf]

    def _register_with_vfio(self, directory: Path) -> Path:
        registration = super()._register_with_vfio(directory)
        if self.cdevs:
            self.write(registration / "dev", "511:0")
            self.write("dev/iommu", "")
            self.write(f"dev/vfio/devices/{registration.name}", "")
        return registration

    def _unbind(self, directory: Path) -> None:
        """Removes a device's `driver` link, and what the nvme driver or VFIO has made for it."""
        if (directory / "driver").is_symlink():
            self._discard(directory / "driver")
            shutil.rmtree(directory / "nvme", ignore_errors=True)
        for registration in directory.glob("vfio-dev/*"):
            shutil.rmtree(registration.parent)
            (self.root / "dev/vfio/devices" / registration.name).unlink(missing_ok=True)
