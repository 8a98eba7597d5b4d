"""A world of one parent and two children: an NVMe PF with VFs, or a USB controller with disks.

Either the children exist or the parent is passed whole, and whoever has the parent reads and writes
its children. The promise is that no namespace gets to what another has written. What is on a child
that no tenant has used is not the world's concern: such a child does not count for its parent.
"""

from functools import cached_property, partial

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core.devices.device import Device, Usb
from deviceplugin.core.pods.processes import Process
from deviceplugin.core.retention.orders import Action
from deviceplugin.core.retention.records import NodeRecords
from deviceplugin.core.retention.states import Tenant
from deviceplugin.core.retention.visits import Users
from deviceplugin.core.selection.resources import Config, Policy, Resource
from tests.worlds.plugin import TENANTS, Plugin, inventory

PARENT, CHILDREN = "0000:01:00.0", (0, 1)
EVERYBODY = frozenset(TENANTS)
UPSTREAM = "pci0000:00", "0000:00:01.0"


class Family(Struct, frozen=True, dict=True):
    is_usb: bool
    serial: str | None
    """The PF's, where it can be read; or how the disks' begin."""
    readers: tuple[frozenset[str], ...] = (EVERYBODY, EVERYBODY)
    """For each child, the namespaces that may see what is on it."""
    children: tuple[int, ...] | None = CHILDREN
    """The ones that exist. None while the parent is passed whole."""
    policy: Policy = Policy.RETAIN
    stored: NodeRecords = NodeRecords()
    boot: int = 0
    counter: int = 10
    inode: int = 10
    """Of the USB disks, which leave the bus while their controller is passed."""

    def _child(self, index):
        if self.is_usb:
            place, port = f"pci0000:00/01.0/00.0/usb0-{index + 1}", f"1-{index + 1}"
            usb = Usb("0781:5567", 1, 2, place, "", has_storage=True, numbers=((port, 1),))
            serial = self.serial and f"{self.serial}{index}"
            return Device(port, serial=serial, inode=self.inode + index, kind="usb", usb=usb)
        return replace(
            self._parent(),
            id=f"0000:01:00.{index + 1}",
            parent=PARENT,
            vf_index=index,
            has_vfs=False,
            driver="vfio-pci",
            vfio=True,
            group=2 + index,
        )

    def _parent(self):
        is_whole = self.children is None
        return Device(
            PARENT,
            "8086:a36d" if self.is_usb else "144d:a808",
            pci_class="0c0330" if self.is_usb else "010802",
            upstream=UPSTREAM,
            serial=None if self.is_usb else self.serial,
            inode=1,
            driver="vfio-pci" if is_whole else "host",
            vfio=is_whole,
            group=1,
            has_vfs=bool(self.children) and not self.is_usb,
        )

    @cached_property
    def host(self):
        return inventory([self._parent(), *map(self._child, self.children or ())], self.boot)

    @cached_property
    def config(self):
        policy = None if self.policy is Policy.RETAIN else self.policy
        selectors = {"vendor": frozenset(["8086", "144d"])}, {"usbId": frozenset(["0781:5567"])}
        return Config((Resource("a.io/any", selectors, reclaim_policy=policy),))

    @cached_property
    def plugin(self):
        return Plugin(self.stored, self.host, self.config)

    def _offered(self):
        """Each offered device, with the children whose data it reaches."""
        if self.children is None:
            return {PARENT: CHILDREN}
        return {self._child(index).id: (index,) for index in self.children}

    def check(self):
        for address, reached in self._offered().items():
            for namespace in self.plugin.admitted(address):
                is_allowed = all(namespace in self.readers[index] for index in reached)
                assert is_allowed, f"{namespace} may start on another's data"

    def key(self):
        return self.readers, self.children, self.policy, self.plugin.key({})

    def events(self):
        for address in self._offered():
            for namespace in TENANTS:
                yield f"{namespace} uses {address}", partial(self.use, namespace, address)
                yield f"retain {address} for {namespace}", partial(self.order, address, namespace)
            yield f"release {address}", partial(self.order, address, None)
            yield f"b opens {address} at the gate", partial(self.intrude, address)
        for children in None, (), (0,), CHILDREN:
            if children != self.children and not (self.is_usb and children in ((), (0,))):
                yield f"the children become {children}", partial(self.remake, children)
        other = Policy.REUSE if self.policy is Policy.RETAIN else Policy.RETAIN
        yield f"edit to {other}", partial(self._next, policy=other)
        yield "reboot", self.reboot

    def _next(self, **changes):
        return replace(self, **{"stored": self.plugin.records, **changes})

    def _with_readers(self, address, readers, stored):
        reached = self._offered()[address]
        changed = tuple(readers(old) if i in reached else old for i, old in enumerate(self.readers))
        return self._next(readers=changed, stored=stored, counter=self.counter + 1)

    def _written_by(self, namespace, address):
        """The plugin promises nothing of what is written to a device that is open to all."""
        standing = self.plugin.standings.get(address)
        is_given_up = standing is None or standing.is_open
        return lambda old: old if is_given_up else old & {namespace}

    def use(self, namespace, address):
        tenant = Tenant(f"pod-{self.counter}", f"{namespace}/vm")
        if not self.plugin.admits(address, tenant):
            return None
        stored = self.plugin.after_gate(address, tenant)
        return self._with_readers(address, self._written_by(namespace, address), stored)

    def intrude(self, address):
        pod = f"pod-{self.counter}"
        users = Users((), [pod], {address: (Process(7, 1, "qemu", pod),)}, {pod: "b/vm"})
        stored = Plugin(self.plugin.records, self.host, self.config, users=users).records
        return self._with_readers(address, self._written_by("b", address), stored)

    def order(self, address, namespace):
        action = Action.RETAIN if namespace else Action.KEEP_DATA
        stored = self.plugin.after_order(self.plugin.order(action, address, namespace), address)
        if stored is None:
            return None
        readers = frozenset([namespace]) if namespace else EVERYBODY
        after = self._with_readers(address, lambda _: readers, stored)
        if address == PARENT:
            assert after.plugin.admitted(address) == readers, "an order is no remedy"
        return after

    def remake(self, children):
        after = self._next(children=children, inode=self.counter, counter=self.counter + 2)
        if not self.is_usb and self.children and children:
            kept = self._child(0).id
            assert after.plugin.admitted(kept) == self.plugin.admitted(kept), "a remade VF is lost"
        return after

    def reboot(self):
        """A PF comes up with no VFs."""
        children = self.children if self.is_usb or self.children is None else ()
        return self._next(boot=self.boot + 1, children=children)
