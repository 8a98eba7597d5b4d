"""What applies to each present device: its record, read together with its policy and children.

A record alone does not say whether a pod may start. A new drive is open to all under `reuse`, and
withheld otherwise. And whoever gets a PF or a USB controller can read the data of its children.
"""

from collections.abc import Iterator, Mapping, Set

from msgspec.structs import replace

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.identity import Identity
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.retention import guessing, matching, retentionreasons, states
from deviceplugin.core.retention.guessing import Lookalikes
from deviceplugin.core.retention.policies import ReclaimRule, ReclaimRules
from deviceplugin.core.retention.records import (
    AbsentDevice,
    DataState,
    Doubt,
    NodeRecords,
    Record,
    Retention,
    Standing,
    Whereabouts,
    card_of,
)
from deviceplugin.core.selection.resources import Policy

Standings = Mapping[str, Standing]
_UNREADABLE = Standing(Retention(DataState.UNKNOWN, doubt=Doubt.UNREADABLE), record="")


class StandingReader:
    """Reads the standings of a host's devices from records that have been matched to it."""

    def __init__(
        self,
        node: NodeRecords,
        host: Inventory,
        rules: ReclaimRules,
        to_be_read: Set[str] = frozenset(),
    ) -> None:
        """`to_be_read` has the drives whose serial `prepare --watch` has yet to try."""
        self._node = node
        self._host = host
        self._rules = rules
        self._to_be_read = to_be_read
        self._guesses = guessing.by_address(guessing.guesses(node))
        self._leftovers = _leftovers_by_suspect(node)

    def all(self) -> Standings:
        """The standing of each device that is storage, or has a rule, a record or children."""
        ids = {*(device.id for device in self._host.storage), *self._rules}
        for address, record in self._node.by_address.items():
            ids.add(address)
            ids.update(vf.id for vf in self._host.children(address) if vf.vf_index in record.vfs)
        for record in self._node.usb:
            if record.retention.holds_data:
                controller = self._host.by_place.get(_controller_place(record.identity.place))
                if controller and controller.vfio:
                    ids.add(controller.id)
        return {device_id: self.of(self._host.devices[device_id]) for device_id in sorted(ids)}

    def of(self, device: Device) -> Standing:
        """The standing of one present device."""
        record, rule = self._node.of(device), self._rules.get(device.id)
        if not self._can_be_placed(device):
            return _UNREADABLE
        own = self._own_retention(device)
        standing = Standing(own, self._record_id(device), is_open=_is_open(own, rule))
        if own.state is DataState.NEW and rule and not standing.is_open:
            singly = rule.resource.singles_out(device, self._node.shared_serials)
            kept_for = rule.resource.retain_for if singly else None
            standing = replace(standing, kept_for=kept_for, is_named_singly=singly)
        standing = _with_children(standing, children_with_data(self._node, device))
        vfs = record.vfs if record and record.address == device.id else {}
        return replace(
            standing,
            retain_for=rule.resource.retain_for if rule else None,
            is_unerasable=not retentionreasons.takes_erase_order(device),
            needs_serial=self._why_serial_is_needed(device, standing),
            leftovers=self._leftovers.get(standing.record, {}),
            vfs_with_data=tuple(index for index, part in vfs.items() if part.holds_data),
        )

    def _own_retention(self, device: Device) -> Retention:
        """The device's retention, before its children count. What is not storage starts free."""
        own = self._node.retention_of(device)
        if not (device.is_storage or own.holds_data):
            return Retention(DataState.FREE, accounted=own.accounted, changes=own.changes)
        if own.state is DataState.NEW and device.usb:
            # Whoever has had the controller could write to a disk that we had not seen.
            place = _controller_place(device.usb.place)
            controller = self._host.by_place.get(place)
            if controller and (above := self._node.retention_of(controller)).holds_data:
                return replace(states.without_consent(above), changes=own.changes)
        return own

    def _can_be_placed(self, device: Device) -> bool:
        """Whether we can tell which record covers the device. A VF's PF may be unreadable."""
        if card_of(device) == device.id:
            return True
        pf = self._host.devices.get(card_of(device))
        return pf is not None and not pf.problem and device.vf_index is not None

    def _record_id(self, device: Device) -> str:
        """The `part_id` of the device. One without a record gets the ID that it would have."""
        card = self._host.devices[card_of(device)]
        record = self._node.of(card) or matching.first_record(self._node, card, self._host)
        return part_id(record, device.vf_index)

    def _why_serial_is_needed(self, device: Device, standing: Standing) -> str | None:
        """Why an NVMe drive has to wait until its serial has been read. None if it need not."""
        if not device.is_nvme or device.serial is not None or standing.is_open:
            return None
        state, rule = standing.retention.state, self._rules.get(device.id)
        guess, record = self._guesses.get(card_of(device)), self._node.of(device)
        if guess and state is DataState.UNKNOWN and self._could_be_resolved(guess):
            return retentionreasons.MAY_BE_SWAPPED
        is_unproved = guess or (record and record.expected_serials)
        if is_unproved and rule and device.id in self._to_be_read:
            return retentionreasons.BEING_READ
        is_to_be_lent = state is DataState.FREE and rule and rule.policy is Policy.ERASE
        return retentionreasons.NEEDED_TO_ERASE if is_to_be_lent and not device.parent else None

    def _could_be_resolved(self, guess: Lookalikes) -> bool:
        """Whether reading the drive's serial could pick out one of its candidates."""
        return any(map(self._node.has_telling_serial, guess.candidates))


def while_unreadable(host: Inventory, rules: ReclaimRules) -> Standings:
    """The standings while the records cannot be read: any device could hold anybody's data."""
    keeping = (device.id for device in host.keeping_data if device.can_be_opened)
    return dict.fromkeys((*rules, *keeping), _UNREADABLE)


def _is_open(own: Retention, rule: ReclaimRule | None) -> bool:
    """Whether any pod may have the device, with nothing noted of that pod."""
    if rule is None:
        return own.state in (DataState.NEW, DataState.FREE)
    # A free drive has to become new first, or it would still pass for blank after an edit.
    return rule.policy is Policy.REUSE and own.state is DataState.NEW


def is_passed_whole(device: Device) -> bool:
    """Whether a pod would get the device itself, and with it whatever its children hold."""
    return device.vfio and not device.has_vfs and not device.parent


def usb_children(node: NodeRecords, controller: Device) -> list[Record]:
    """The records of the USB devices that were last seen behind this controller."""
    return [
        record for record in node.usb if _controller_place(record.identity.place) == controller.path
    ]


def _controller_place(usb_place: str) -> str:
    """The place of the controller that a USB device is behind."""
    return usb_place.rpartition("/")[0]


def children_with_data(node: NodeRecords, device: Device) -> list[Retention]:
    """The retentions of the VFs and USB disks whose data a pod could read through this device."""
    if not is_passed_whole(device):
        return []
    own = node.of(device)
    vfs = own.vfs.values() if own else ()
    children = [*vfs, *(record.retention for record in usb_children(node, device))]
    return [child for child in children if child.holds_data]


def _with_children(standing: Standing, children: list[Retention]) -> Standing:
    """The standing of a parent whose children hold data. They only narrow who may have it."""
    if not children:
        return standing
    own = standing.retention
    is_kept_for_same = all(standing.kept_for in child.namespaces for child in children)
    counted = children if standing.is_open or is_kept_for_same else [own, *children]
    together = states.merged(counted, Doubt.CHILDREN)
    changes = own.changes + sum(child.changes for child in children)
    retention = replace(together, pod=own.pod, accounted=own.accounted, changes=changes)
    return Standing(retention, standing.record)


def _leftovers_by_suspect(node: NodeRecords) -> dict[str, dict[str, tuple[str, ...]]]:
    """Each drive's `Standing.leftovers`, by the ID of its record.

    These are the leftover records that only this drive might be, and that have no telling serial.
    An order settles a guess, so this looks at the records as they would be by then.
    """
    for guess in guessing.guesses(node):
        if len(guess.stand_ins) == 1:  # pragma: no mutate (only for speed)
            node = guessing.settle(node, guess.stand_ins[0].address)
    found: dict[str, dict[str, tuple[str, ...]]] = {}
    for record in node.records:
        if not record.is_here and len(record.may_be) == 1 and not node.has_telling_serial(record):
            found.setdefault(record.may_be[0], {})[record.id] = record.retention.namespaces
    return found


def part_id(record: Record, vf: int | None) -> str:
    """The ID by which people and requests name a record, or one VF in it."""
    return record.id if vf is None else f"{record.id}.{vf}"


def absent_devices(node: NodeRecords, host: Inventory) -> Iterator[AbsentDevice]:
    """The devices that have left, and the VFs that held data and do not exist just now."""
    for record in node.records:
        if record.whereabouts is Whereabouts.ABSENT:
            yield AbsentDevice(record.identity, Standing(record.retention, record.id))
        elif not record.is_here or is_passed_whole(host.devices[record.address]):
            continue  # a guessed drive, or the PF itself, shows what these hold
        vfs = host.children(record.address) if record.is_here else ()
        existing = {vf.vf_index for vf in vfs}
        for index, retention in record.vfs.items():
            if retention.holds_data and index not in existing:
                place = Identity(f"{record.identity.place}/virtfn{index}", record.vf_model)
                yield AbsentDevice(place, Standing(retention, part_id(record, index)))
