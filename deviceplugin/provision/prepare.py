"""One round of `prepare`: makes the host as declared, going on past whatever it must refuse."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from msgspec.structs import replace

from deviceplugin.core import units
from deviceplugin.core.hostfacts import HostFacts
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.node import facts
from deviceplugin.node.settings import Settings
from deviceplugin.plans.phases import PHASES, Phase
from deviceplugin.plans.steps import (
    Change,
    CreationPlan,
    Rebinding,
    Removal,
    Step,
    VfChange,
    VfProbe,
)
from deviceplugin.provision import drivers, mdevs, vfs, vgpus
from deviceplugin.provision.change import CHANGED, change
from deviceplugin.provision.writes import interruptible
from deviceplugin.store import locks

BUSY = Reason(
    Cause.IN_USE, "another `prepare` is running on this node", "leave the work to that one"
)


class Attempts:
    """Says whether a change may be tried now. This one always does; `--watch` has a wiser one."""

    def why_not_yet(self, step: Step) -> tuple[Reason, ...]:
        return ()

    def made(self, step: Step, failure: tuple[Reason, ...]) -> None:
        pass


def once(
    settings: Settings, tell: Callable[[Change], None], *, restore: bool, dry_run: bool
) -> list[Step]:
    """Returns what it could not do, with the reasons."""
    interruptible()
    with locks.Lock(settings.store, [locks.PREPARE]) as alone:
        work = Round(settings, restore, tell, Attempts(), alone)
        work.dry_run() if dry_run else work.run()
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
        self.now = facts.look(settings)
        self.left: list[Step] = []

    def dry_run(self) -> None:
        for step in (step for phase in PHASES for step in self._ready(phase, self.now)):
            assert step.change
            self._tell(step.change)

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
                self.now = facts.look(self._settings)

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
        wanted = units.of_all(touched, self.now.state.inventory)
        try:
            with change(self._settings, wanted, "prepare", takes) as now:
                self.left = left_before
                for step in self._ready(phase, now):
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
        self._has_made_vfs |= isinstance(step.change, VfChange)
        self._attempts.made(step, failure)


def taken_by(steps: Iterable[Step]) -> dict[str, str]:
    return {i: str(step.change).split("\n")[0] for step in steps for i in step.takes}


def _carry_out(settings: Settings, planned: Change, now: HostFacts) -> None:
    match planned:
        case Rebinding(moves):
            drivers.apply(settings, now, moves, by_prepare=True)
        case VfChange(parent):
            vfs.set_count(settings, planned, now.record(parent).vf_count)
        case VfProbe(parent):
            vfs.probe(settings, parent, now.record(parent).vf_count)
        case Removal(devices):
            for device in devices:
                if device.mdev:
                    mdevs.remove(settings.machine, device.id)
                else:
                    vgpus.remove(settings, device.id)
        case CreationPlan(_, parents, kind, profile, count):
            if profile:
                made = (vf for vf in parents if vgpus.make(settings, vf, profile))
            else:
                made = (
                    i for each in parents for i in mdevs.make(settings.machine, each, kind or "")
                )
            list(islice(made, count))
