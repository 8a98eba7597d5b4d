"""One round of `prepare`: makes the host as declared, going on past whatever it must refuse."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

from msgspec.structs import replace

from deviceplugin.core.holds import BY_PREPARE
from deviceplugin.core.offers import kinds
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.core.retention.visits import PROBES
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.look import facts
from deviceplugin.look.settings import Settings
from deviceplugin.plans import cards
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
from deviceplugin.provision.vfio import serials
from deviceplugin.provision.writes import interruptible
from deviceplugin.store import history, locks, sightings

BUSY = Reason(
    Cause.IN_USE, "another `prepare` is running on this node", "leave the work to that one"
)


_EDITED = Reason(Cause.HELD, "the configuration is being written", "run it again once that is done")
_WHOLE_TRIES = 10


class Attempts:
    """Says whether a change may be tried now. This one always does; `--watch` has a wiser one."""

    def why_not_yet(self, step: Step) -> tuple[Reason, ...]:
        return ()

    def made(self, step: Step, failure: tuple[Reason, ...]) -> None:
        pass


def once(settings: Settings, tell: Callable[[Change], None], *, restore: bool) -> list[Step]:
    """Returns what it could not do, with the reasons."""
    interruptible()
    with locks.Lock(settings.store, [locks.PREPARE]) as alone:
        (work := Round(settings, restore, tell, Attempts(), alone)).run()
    return work.left


class Round:
    def __init__(
        self,
        settings: Settings,
        restore: bool,
        tell: Callable[[Change], None],
        attempts: Attempts,
        alone: locks.Lock,
    ) -> None:
        """`alone` is taken before the first change."""
        self._settings = settings
        self._restore = restore
        self._tell = tell
        self._attempts = attempts
        self._alone = alone
        self._has_made_vfs = False
        self._content = _whole_config(settings)
        self.now = self._look()
        self.left: list[Step] = []

    def run(self) -> None:
        resources = self.now.state.config.resources
        if any(r.prepare and r.prepare.bind and not r.types for r in resources):
            try:
                drivers.load_driver(self._settings.machine, "vfio-pci")
            except Refused as refusal:
                self.left.append(Step("vfio-pci", None, refusal.reasons))
        for phase in PHASES:
            earlier = list(self.left)
            if ready := self._ready(phase, self.now):
                self._alone.take(BUSY, 2)
                self._change(phase, ready, earlier)
                self.now = self._look()

    def _look(self) -> HostFacts:
        now = self._checked(facts.look(self._settings, keep_up=True))
        if uses := dict(_new_host_uses(now)):
            sightings.note_host_uses(self._settings.store, now.state.inventory, uses)
        return now

    def _checked(self, now: HostFacts) -> HostFacts:
        if self._settings.read_config() != self._content:
            raise Refused(_EDITED)
        if now.scan.holds_unknown:
            raise Refused(now.scan.holds_unknown)
        if now.way_back_outdated:  # a plan without those notes would forget what is ours
            raise Refused(now.way_back_outdated)
        return now

    def _ready(self, phase: Phase, now: HostFacts) -> list[Step]:
        """The others are left."""
        steps = [
            step if step.obstacles else replace(step, obstacles=self._attempts.why_not_yet(step))
            for step in phase(now, self._restore)
        ]
        self.left += (step for step in steps if step.obstacles)
        return [step for step in steps if not step.obstacles]

    def _change(self, phase: Phase, ready: Sequence[Step], left_before: list[Step]) -> None:
        touched, takes = {each for step in ready for each in step.touches}, taken_by(ready)
        wanted = kinds.units_of(touched, self.now.state.inventory)
        try:
            with change(self._settings, wanted, BY_PREPARE, takes) as now:
                self.left = left_before
                for step in self._ready(phase, self._checked(now)):
                    if step.touches <= touched and takes.keys() >= {*step.takes}:
                        self._apply(step, now)
                    else:
                        self.left.append(replace(step, obstacles=(CHANGED,)))
        except drivers.Interrupted:
            raise
        except Refused as refusal:
            self.left += (replace(step, obstacles=refusal.reasons) for step in ready)

    def _apply(self, step: Step, now: HostFacts) -> None:
        assert step.change
        if not (isinstance(step.change, VfProbe) and self._has_made_vfs):
            self._tell(step.change)
        failure: tuple[Reason, ...] = ()
        try:
            _carry_out(self._settings, step.change, now)
        except drivers.Interrupted:
            raise
        except Refused as refusal:
            self.left.append(replace(step, obstacles=(failure := refusal.reasons)))
        if failure or not isinstance(step.change, Rebinding | Identification | VfProbe):
            what = str(step.change).replace("\n", "; ") + "".join(f"; {r.problem}" for r in failure)
            event, subjects = "failed-change" if failure else "change", step.takes or [step.subject]
            history.note(
                self._settings.store, now.state.inventory, event, subjects, BY_PREPARE, what
            )
        self._has_made_vfs |= isinstance(step.change, VfChange)
        self._attempts.made(step, failure)


def _whole_config(settings: Settings) -> bytes | None:
    for _ in range(_WHOLE_TRIES):
        content = settings.read_config()
        if not (seconds := settings.config_whole_in()):
            return content
        time.sleep(seconds)
    raise Refused(_EDITED)


def _new_host_uses(now: HostFacts) -> Iterator[tuple[str, str]]:
    """Of any NIC or drive, since an edit may select it just while it is idle."""
    for device in now.state.inventory.devices.values():
        on_host = device.driver and not device.vfio and (device.is_network or device.is_storage)
        if on_host and not now.notes(device.id).host_use:
            details = now.details(device)
            lasting = (c for c in details.clients if not PROBES.search(c))
            if use := next(chain(details.host_uses, lasting), None):
                yield device.id, use


def taken_by(steps: Iterable[Step]) -> dict[str, str]:
    said = ((step, str(step.change or "changing its driver").split("\n")[0]) for step in steps)
    return {i: text for step, text in said for i in step.takes}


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
        case CreationPlan(card, parents, kind, profile, count):
            if profile:
                spare = (now.state.inventory.devices[vf] for vf in parents)
                made = (vf.id for vf in spare if vgpus.make(settings, vf, profile[0]))
            else:
                made = (
                    i
                    for each in parents
                    for i in mdevs.make(settings.machine, card, each, kind or "")
                )
            if (done := len(list(islice(made, count)))) < (count or 1):
                raise Refused(
                    cards.no_room(card, profile[1] if profile else kind or "", done, more=True)
                )
