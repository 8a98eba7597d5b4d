"""Takes one look at the node for a command. It needs no running `serve`."""

import time
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from deviceplugin.config.errors import ConfigError
from deviceplugin.core import reasons
from deviceplugin.core.assignments import goals
from deviceplugin.core.devices import faults
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.fabric.board import FabricReport
from deviceplugin.core.handoff import adoption, ownership
from deviceplugin.core.handoff.ownership import OwnerFacts
from deviceplugin.core.offers import pools
from deviceplugin.core.pods.owners import Owner
from deviceplugin.core.reasons import Reason, Refused
from deviceplugin.core.retention import assessment, policies, visits
from deviceplugin.core.retention.assessment import Assessment, Situation
from deviceplugin.core.selection import exclusions
from deviceplugin.core.selection.resources import Config, Fabric, Guard, Resource
from deviceplugin.core.state import nvlink
from deviceplugin.core.state.hostfacts import HostFacts, UsageScan
from deviceplugin.core.state.nodestate import NodeState, compose
from deviceplugin.core.state.usage import Usage
from deviceplugin.host.devices import details, enabled, inventory, mdevs
from deviceplugin.host.io.failures import ReadFailed
from deviceplugin.host.pods import podscan, processes
from deviceplugin.look import kubeletfacts, retention, survey
from deviceplugin.look.kubeletfacts import KubeletFacts
from deviceplugin.look.observations import Observations
from deviceplugin.look.settings import Settings
from deviceplugin.store import ledger as ledger_files
from deviceplugin.store import locks
from deviceplugin.store import retention as retention_files
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import Ledger, Served
from deviceplugin.store.notes import NoteFiles
from deviceplugin.store.retention import StoredRetention


def look(settings: Settings, *, as_served: bool = False, keep_up: bool = False) -> HostFacts:
    """Reads the node as it is now.

    With `as_served`, a broken configuration gives way to the last good one, as it does in `serve`.
    With `keep_up`, what the look shows is also written down, such as a serial that has appeared.
    Only `prepare` asks for that.
    """
    config, broken = _config(settings, as_served)
    return replace(under(settings, config, keep_up=keep_up), broken_config=broken)


def under(settings: Settings, config: Config, *, keep_up: bool = False) -> HostFacts:
    """Reads the node as it is now, but with this configuration in place of the file's."""
    served = _served(settings)
    ledger, ledger_problem = _read_ledger(settings.store)
    seen = _observe(settings, config, served, ledger or Ledger(), keep_up)
    if not (seen.fabric or keep_up) and (fabric := nvlink.settings(seen.config, seen.usage)):
        seen = replace(seen, fabric=_ask_fabric_manager(fabric, settings))
    records = retention_files.follow(settings.store)
    problems = ledger_problem, records.problem, *seen.stored.problems
    seen = replace(seen, problems=tuple(problem for problem in problems if problem))

    assigned = pools.assign(seen.host, seen.config, {}, seen.usage.pinned(seen.host))
    rules = policies.rules(seen.host, seen.config, assigned)
    found = _assess(settings, records.document, ledger, seen.situation(rules))
    state = seen.state(assigned, rules, found)

    # A USB device may have left just now, before `serve` has noticed.
    advertised = {**served.usb_offers, **served.vanished}
    vanished = {i: name for i, name in advertised.items() if i not in seen.host.devices}
    scan = survey.of(settings, seen, state, vanished)
    facts = details.add_to(settings.machine, state, scan)
    return replace(facts, users=seen.users, way_back_outdated=seen.stored.way_back_outdated)


def devices(settings: Settings) -> Inventory:
    """Reads the devices alone, for a command that needs neither the configuration nor the pods."""
    served = _served(settings)
    return NoteFiles(settings.store).read_host(Config(), served, hung=served.unresponsive)


def of_snapshot(settings: Settings, scan: UsageScan) -> HostFacts:
    """Reads an unpacked snapshot. Its `scan` stands in for the pods and the state files."""
    config = settings.load_config()
    host = inventory.read(settings.machine, config, scan.serials, {}, hung=scan.unresponsive)
    originals = {i: replace(d, inode=scan.inodes.get(i, 0)) for i, d in host.devices.items()}
    usb = {device.id: device for device in scan.usb}
    host = replace(host, devices=originals | usb, boot_id=scan.boot_id)
    config = exclusions.with_present_addresses(config, scan.excluded, host)
    others = mdevs.parents_off_pci(settings.machine)
    stored = {i: notes.assignment for i, notes in scan.usage.notes.items() if notes.assignment}
    records = goals.with_found(stored, config, host, others)
    config = goals.with_assignments(config, records, host, others)
    return details.add_to(settings.machine, state_with(host, config, scan.usage), scan)


def state_with(host: Inventory, config: Config, usage: Usage) -> NodeState:
    """The state of a host whose `usage` is complete already, with whose data is where."""
    assigned = pools.assign(host, config, {}, usage.pinned(host))
    return compose(host, config, assigned, usage, {}, policies.rules(host, config, assigned))


def _config(settings: Settings, as_served: bool) -> tuple[Config, Reason | None]:
    """The configuration, and if it is only the last good one, what is wrong with the file."""
    try:
        return settings.load_config(), None
    except ConfigError as error:
        if not as_served:
            raise
        return settings.config_in_force(error), reasons.last_good_config(error)


def _read_ledger(store: Store) -> tuple[Ledger | None, Reason | None]:
    """The ledger, unless it cannot be read, and whatever is wrong with its file or its disk."""
    try:
        ledger, damage = ledger_files.read(store)
    except Refused as refusal:
        return None, refusal.reasons[0]
    return ledger, damage or store.why_full()


def _observe(
    settings: Settings, config: Config, served: Served, ledger: Ledger, keep_up: bool
) -> Observations:
    """Finds in one go what the loops of `serve` would, and stores nothing of the pods."""
    machine, store = settings.machine, settings.store
    note_files = NoteFiles(store)
    host = note_files.read_host(config, served, hung=served.unresponsive)
    if keep_up:
        note_files.keep_up(config, host)
    stored = note_files.facts(host)
    config = note_files.in_force(config, host)

    ours = config.by_name(host.devices.values())
    kubelet = kubeletfacts.read(machine, ours)
    owners, gone = _owners(settings, ledger, kubelet, host, ours)
    change = faults.HardwareChange(None, host, {}, stored.cleared_at, host.boot_id, time.time())

    found = processes.scan(machine, host, {})
    if Guard.PODS in config.guards:
        found = {**enabled.scan(machine, host, host.devices), **found}
    return Observations(
        host=host,
        config=config,
        stored=stored,
        kubelet=kubelet,
        ledger=replace(ledger, owners=owners, faults=faults.revise(ledger.faults, change)),
        gone=gone,
        processes=found,
        waits=served.waits,
        not_extended=served.not_extended,
        without_class=served.without_class,
        fabric=served.fabric,
    )


def _ask_fabric_manager(fabric: Fabric, settings: Settings) -> FabricReport:
    """What Fabric Manager says now, for when no `serve` has asked it."""
    from deviceplugin.host.fabric import client

    try:
        return FabricReport(client.list_partitions(fabric, settings.fabric_root).listed)
    except Refused as refusal:
        return FabricReport(unreachable=refusal.reasons[0])


def _served(settings: Settings) -> Served:
    """What a running `serve` tells the commands. Once it has ended, only its vGPU names hold."""
    served = settings.store.load_or_empty(Served)
    with suppress(ReadFailed):
        if locks.is_taken(settings.store, locks.SERVE):
            return served
    return Served(vgpu_names=served.vgpu_names)


def _owners(
    settings: Settings,
    ledger: Ledger,
    kubelet: KubeletFacts,
    host: Inventory,
    ours: Mapping[str, Resource],
) -> tuple[tuple[Owner, ...], frozenset[str]]:
    """The ledger's owners with the pods that `serve` would adopt, and which of them are gone."""
    assignments = [each for each in kubelet.assignments if adoption.devices_of(each, host, ours)]
    pods = {owner.pod for owner in ledger.owners} | {each.pod for each in assignments}
    seen = podscan.scan(settings.machine, pods, ledger.owners)
    gone = ownership.gone(ledger.owners, seen)
    known = OwnerFacts(ledger.owners, gone, seen, ledger.waiting)
    owners = adoption.with_instances_of_older_owners(
        adoption.adopt(assignments, known, host, ours), gone, host
    )
    return kubelet.with_names(owners), gone


def _assess(
    settings: Settings, stored: StoredRetention | None, ledger: Ledger | None, situation: Situation
) -> Assessment:
    """What the records of retention say, together with what this look shows.

    What follows from a policy or from a pod's end shows only once `serve` has stored it.
    `stored` and `ledger` are None if unreadable. Without `stored`, all data counts as unknown.
    """
    if stored is None:
        return assessment.assess(None, situation)
    no_time = 0  # so that two looks at the same node agree
    node = retention.opened(
        stored, situation, retention.read_predecessor(settings, stored, ledger), no_time
    )
    node = retention.with_host_use(settings, node, situation, no_time)
    node = visits.with_users(node, situation.host, situation.rules, situation.users, no_time)
    return assessment.assess(node, situation)
