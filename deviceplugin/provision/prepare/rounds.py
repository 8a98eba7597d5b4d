"""A round of `prepare`: makes the host as declared, going on past whatever it must refuse.

A round goes through the phases of `plans/phases.py`. In each phase it does this:

1. Plan the steps from the latest look. A step with an obstacle is left undone.
2. If any step is ready, hold and lock its devices, as `provision/change.py` tells.
3. Plan again from the look that was taken under the locks, and carry out those steps.
4. Look again, so that the next phase sees what this one has made.

So a host that is as declared costs one look, and no lock is taken.

At the end, the record of each card that is on its way to a new use moves on. That may give the card
another goal, such as the next use of a trial, and the round then goes through the phases again.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from msgspec.structs import replace

from deviceplugin.core.devices.device import MdevType
from deviceplugin.core.holds import BY_PREPARE
from deviceplugin.core.offers import kinds
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.retention.visits import PROBES
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.look import facts
from deviceplugin.look.settings import Settings
from deviceplugin.plans import assignedcards, cardreasons, cards
from deviceplugin.plans.driverphases import binds_devices
from deviceplugin.plans.phases import PHASES, Phase
from deviceplugin.plans.steps import (
    Change,
    CreationPlan,
    Identification,
    Rebinding,
    Removal,
    Step,
    VfChange,
    VfProbe,
)
from deviceplugin.provision.change import CHANGED, change
from deviceplugin.provision.prepare import drivers, mdevs, vfs, vgpus
from deviceplugin.provision.prepare.assignments import ChangingCards
from deviceplugin.provision.vfio import serials
from deviceplugin.provision.writes import PROBE_SECONDS, interruptible
from deviceplugin.store import history, locks, notes, sightings

BUSY = Reason(
    Cause.IN_USE,
    "another `prepare` is running on this node",
    "leave the work to that one, which follows edits if it has --watch",
)
BUSY_SECONDS = 2
"""How long to wait for another `prepare` to let go of the node."""
_EDITED = Reason(Cause.HELD, "the configuration is being written", "run it again once that is done")
_CONFIG_READ_TRIES = 10
_SETTLE_POLL_SECONDS = 0.5


class Attempts:
    """Says whether a change may be tried now. Here each gets one try; `--watch` gives more."""

    def __init__(self) -> None:
        self._failures: dict[str, tuple[Reason, ...]] = {}

    def why_not_yet(self, key: str, step: Step) -> tuple[Reason, ...]:
        """The reasons to put off the step with this `change_key`. None if it may be tried now."""
        return self._failures.get(key, ())

    def made(self, key: str, failure: tuple[Reason, ...]) -> None:
        """Takes note that a step has been tried. `failure` is empty if it has worked."""
        self._failures[key] = failure


def change_key(step: Step, now: HostFacts) -> str:
    """What makes two steps the same change.

    `takes` tells giving a device back from binding it. A card's record has a new version with each
    new goal, so a change for a new assignment is never a repeat.
    """
    card = assignedcards.card_of_step(step, now)
    record = now.notes(card.id).assignment if card else None
    count = step.change.after if isinstance(step.change, VfChange) else None
    version = record.version if record else None
    return f"{type(step.change).__name__} {step.subject} {bool(step.takes)} {count} {version}"


def once(
    settings: Settings,
    tell: Callable[[Change], None],
    *,
    restore: bool,
    only_card: str | None = None,
) -> list[Step]:
    """Runs one round, and returns the steps that it has left undone, each with the reasons."""
    interruptible()
    with locks.Lock(settings.store, [locks.PREPARE]) as prepare_lock:
        this_round = Round(
            settings, restore=restore, tell=tell, attempts=Attempts(), prepare_lock=prepare_lock
        )
        this_round.run(only_card)
    return this_round.left


class Round:
    """A single pass through all phases, under one version of the configuration."""

    def __init__(
        self,
        settings: Settings,
        *,
        restore: bool,
        tell: Callable[[Change], None],
        attempts: Attempts,
        prepare_lock: locks.Lock,
    ) -> None:
        """Takes the first look. `tell` is called with each change, just before it is made.

        `prepare_lock` keeps any other `prepare` off the node. It is taken before the first change.
        """
        self._settings = settings
        self._restore = restore
        self._tell = tell
        self._attempts = attempts
        self._prepare_lock = prepare_lock
        self._has_changed_vfs = False
        self._only_card: str | None = None
        self._config_content = _read_settled_config(settings)
        self.now = self._look()
        """The latest look at the host."""
        self._changing = ChangingCards(settings.store, self.now)
        self.left: list[Step] = []
        """The steps that are left undone, each with its obstacles."""

    def run(self, only_card: str | None = None) -> None:
        """Makes the changes. With `only_card`, it leaves all else as it is."""
        self._only_card = only_card
        self._run_phases()
        while self._advance_cards():
            self.now = self._look()
            self._changing = ChangingCards(self._settings.store, self.now)
            self._run_phases()

    def _advance_cards(self) -> bool:
        """Moves the cards' records on. Returns whether the phases have more to do for that."""
        deadline = time.monotonic() + PROBE_SECONDS
        while self._changing.may_still_settle(self.now) and time.monotonic() < deadline:
            time.sleep(_SETTLE_POLL_SECONDS)
            self.now = self._look()
            self._run_phases()
        return self._changing.advance(self.now)

    def _run_phases(self) -> None:
        self.left = []
        self._load_vfio_pci()
        for phase in PHASES:
            left_before = list(self.left)
            if ready := self._plan(phase, self.now):
                self._prepare_lock.take(BUSY, BUSY_SECONDS)
                self._run_phase(phase, ready, left_before)
                self.now = self._look()

    def _load_vfio_pci(self) -> None:
        """Loads the driver if any resource binds devices, whether or not one needs that now."""
        if not any(binds_devices(resource) for resource in self.now.state.config.resources):
            return
        try:
            drivers.load_driver(self._settings.machine, "vfio-pci")
        except Refused as refusal:
            self.left.append(Step("vfio-pci", obstacles=refusal.reasons))

    def _look(self) -> HostFacts:
        """Looks at the host, and notes which NICs and drives the host is seen to use."""
        now = facts.look(self._settings, keep_up=True)
        self._check_look(now)
        if uses := dict(_new_host_uses(now)):
            sightings.note_host_uses(self._settings.store, now.state.inventory, uses)
        if listed := dict(_new_mdev_types(now)):
            notes.note_mdev_types(self._settings.store, listed)
        return now

    def _check_look(self, now: HostFacts) -> None:
        """Raises Refused if no plan may rest on this look."""
        if self._settings.read_config() != self._config_content:
            raise Refused(_EDITED)
        if now.scan.holds_unknown:
            raise Refused(now.scan.holds_unknown)
        if now.way_back_outdated:  # a plan without those notes would forget what is ours
            raise Refused(now.way_back_outdated)

    def _plan(self, phase: Phase, now: HostFacts) -> list[Step]:
        """Returns the phase's steps that can be carried out now, and adds the others to `left`."""
        ready = []
        for step in phase(now, self._restore):
            card = assignedcards.card_of_step(step, now)
            if self._only_card and not (card and card.id == self._only_card):
                continue
            if step.obstacles:
                self.left.append(step)
            elif not_yet := self._attempts.why_not_yet(change_key(step, now), step):
                self.left.append(replace(step, obstacles=not_yet))
                self._changing.failed(step, not_yet[0], now)
            else:
                ready.append(step)
        return ready

    def _run_phase(self, phase: Phase, ready: Sequence[Step], left_before: list[Step]) -> None:
        """Holds and locks what the `ready` steps need, plans again, and carries that plan out."""
        touched = {device_id for step in ready for device_id in step.touches}
        takes = taken_by(ready)
        units = kinds.units_of(touched, self.now.state.inventory)
        try:
            with change(self._settings, units, BY_PREPARE, takes) as now:
                self.left = left_before  # the second plan replaces the first
                self._check_look(now)
                for step in self._plan(phase, now):
                    is_locked = step.touches <= touched
                    is_held = all(device_id in takes for device_id in step.takes)
                    if is_locked and is_held:
                        self._apply(step, now)
                    else:
                        self.left.append(replace(step, obstacles=(CHANGED,)))
        except drivers.Interrupted:
            raise
        except Refused as refusal:
            self.left += (replace(step, obstacles=refusal.reasons) for step in ready)

    def _apply(self, step: Step, now: HostFacts) -> None:
        """Carries out one step. If that fails, the step is left undone and the round goes on."""
        assert step.change
        self._changing.before_write(step, now)
        # To the user, the probe that follows new VFs is part of making them.
        is_told_already = isinstance(step.change, VfProbe) and self._has_changed_vfs
        if not is_told_already:
            self._tell(step.change)
        failure: tuple[Reason, ...] = ()
        try:
            _carry_out(self._settings, step.change, now)
        except drivers.Interrupted:
            raise
        except Refused as refusal:
            failure = refusal.reasons
            self.left.append(replace(step, obstacles=failure))
            self._changing.failed(step, failure[0], now)
        self._note_in_history(step, failure, now)
        if isinstance(step.change, VfChange):
            self._has_changed_vfs = True
        # A probe ends each change of VFs, and so is no sign that something undoes our work.
        if failure or not isinstance(step.change, VfProbe):
            self._attempts.made(change_key(step, now), failure)

    def _note_in_history(self, step: Step, failure: tuple[Reason, ...], now: HostFacts) -> None:
        # `drivers.apply` notes each move itself. The other two are worth a line only if they fail.
        if not failure and isinstance(step.change, Rebinding | Identification | VfProbe):
            return
        event = "failed-change" if failure else "change"
        subjects = step.takes or [step.subject]
        parts = str(step.change).split("\n") + [reason.problem for reason in failure]
        detail = "; ".join(parts)
        history.note(self._settings.store, now.state.inventory, event, subjects, BY_PREPARE, detail)


def _read_settled_config(settings: Settings) -> bytes | None:
    """The content of the configuration file, once the file counts as completely written.

    Half of a file can be valid, and yet lack an `exclude`. The result is None if the settings name
    no file. A file that is missing or unreadable raises ConfigError.
    """
    for _ in range(_CONFIG_READ_TRIES):
        content = settings.read_config()
        seconds_to_wait = settings.seconds_until_config_is_whole()
        if not seconds_to_wait:
            return content
        time.sleep(seconds_to_wait)
    raise Refused(_EDITED)


def _new_host_uses(now: HostFacts) -> Iterator[tuple[str, str]]:
    """Each NIC or drive that the host is seen to use for the first time, with that use.

    Once the use is noted, `prepare` leaves the device to the host even while it is idle.
    Devices that no resource selects count too, since an edit may select one just while it is idle.
    """
    for device in now.state.inventory.devices.values():
        on_host = device.driver and not device.vfio and (device.is_network or device.is_storage)
        if on_host and not now.notes(device.id).host_use:
            details = now.details(device)
            lasting_clients = [client for client in details.clients if not PROBES.search(client)]
            if uses := [*details.host_uses, *lasting_clients]:
                yield device.id, uses[0]


def _new_mdev_types(now: HostFacts) -> Iterator[tuple[str, tuple[MdevType, ...]]]:
    """Each model of a card on demand that lists other types than are stored, with those types."""
    for card in assignedcards.present_cards(now):
        listed = cards.listed_mdev_types(card, now)
        if card.pci_id and listed and listed != now.scan.mdev_types.get(card.pci_id):
            yield card.pci_id, listed


def taken_by(steps: Iterable[Step]) -> dict[str, str]:
    """The devices that these steps take from pods, each with one line on what will happen."""
    takes = {}
    for step in steps:
        description = str(step.change) if step.change else "changing its driver"
        first_line = description.split("\n")[0]
        for device_id in step.takes:
            takes[device_id] = first_line
    return takes


def _carry_out(settings: Settings, planned: Change, now: HostFacts) -> None:
    match planned:
        case Rebinding(moves):
            drivers.apply(settings, now, moves, by_prepare=True)
        case Identification(device):
            serials.identify(settings, device, now)
        case VfChange():
            vfs.set_count(settings, planned, now)
        case VfProbe(parent):
            vfs.probe(settings, parent, now.notes(parent).vf_count)
        case Removal(devices):
            for device in devices:
                if device.mdev:
                    mdevs.remove(settings.machine, device.id)
                else:
                    vgpus.remove(settings, device)
        case CreationPlan():
            _create(settings, planned, now)


def _create(settings: Settings, plan: CreationPlan, now: HostFacts) -> None:
    """Makes as many devices as planned. Where the plan is to fill the card, one is enough."""
    made = list(islice(_make_one_by_one(settings, plan, now), plan.count))
    if len(made) < (plan.count or 1):
        raise Refused(cardreasons.no_room(plan.card, plan.type_name, len(made), more=True))


def _make_one_by_one(settings: Settings, plan: CreationPlan, now: HostFacts) -> Iterator[str]:
    """Makes one more mdev or vGPU each time that it is advanced, until the card is full."""
    for parent in plan.parents:
        if plan.profile:
            vf = now.state.inventory.devices[parent]
            if vgpus.make(settings, vf, plan.profile.number):
                yield vf.id
        else:
            yield from mdevs.make(settings.machine, plan.card, parent, plan.type_name)
