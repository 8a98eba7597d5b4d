"""One pass of `prepare`: makes the host what is declared, going on past whatever it must refuse.

To take a device away, it has `serve` withhold it, locks its group, and then looks at the holders
again. So a pod either has its grant before that look, and is waited for, or gets none.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress

from msgspec.structs import replace

from deviceplugin.core import reasons
from deviceplugin.core.hostfacts import HostFacts
from deviceplugin.core.reasons import Cause, Reason, Refused
from deviceplugin.host import locks, state
from deviceplugin.host.paths import Paths
from deviceplugin.node import oneshot
from deviceplugin.node.settings import Settings
from deviceplugin.provision import creation, makers, preparation, rebind
from deviceplugin.provision.steps import Change, Making, Rebinding, Removal, Step, VfChange, VfProbe

_Phase = Callable[[HostFacts, bool], Iterator[Step]]
_PHASES: Sequence[_Phase] = (
    creation.removals,
    preparation.returns,
    preparation.vf_counts,
    preparation.bindings,
    preparation.probes,
    creation.makings,
)
_DRAIN_SECONDS = 10
_BUSY = Reason(
    Cause.IN_USE, "another `prepare` is running on this node", "leave the work to that one"
)


def alone(paths: Paths) -> AbstractContextManager[None]:
    return locks.holding(paths, [locks.PREPARE], _BUSY, wait=2)


class Attempts:
    """Says whether a change may be tried now. This one always does; `--watch` has a wiser one."""

    def why_not_yet(self, step: Step) -> tuple[Reason, ...]:
        return ()

    def made(self, step: Step, failure: tuple[Reason, ...]) -> None:
        pass


class Round:
    def __init__(
        self,
        settings: Settings,
        *,
        restore: bool,
        tell: Callable[[Change], None],
        attempts: Attempts | None = None,
    ) -> None:
        """With `attempts` it is one of a series, whose caller has the lock and ends the drain."""
        self._settings = settings
        self._paths = settings.paths
        self._restore = restore
        self._tell = tell
        self._attempts = attempts or Attempts()
        self._is_alone = attempts is not None
        self._cleanup = ExitStack()
        self._has_made_vfs = False
        self.now = oneshot.look(settings)
        self.left: list[Step] = []
        """What it could not do, with the reasons."""

    def dry_run(self) -> None:
        for step in (step for phase in _PHASES for step in phase(self.now, self._restore)):
            if step.obstacles:
                self.left.append(step)
            elif step.change:
                self._tell(step.change)

    def run(self) -> None:
        with self._cleanup:
            if any(
                r.prepare and r.prepare.bind and not r.types
                for r in self.now.state.config.resources
            ):
                try:
                    rebind.load_driver(self._paths, "vfio-pci")
                except Refused as refusal:
                    self.left.append(Step("vfio-pci", None, refusal.reasons))
            for phase in _PHASES:
                self._run_phase(phase)

    def _run_phase(self, phase: _Phase) -> None:
        steps = [self._in_time(step) for step in phase(self.now, self._restore)]
        if not (ready := [step for step in steps if not step.obstacles]):
            self.left += steps
            return
        if not self._is_alone:
            self._cleanup.enter_context(alone(self._paths))
            self._cleanup.callback(end_drain, self._paths)
            self._is_alone = True
        drained = self._drain(ready)
        touched = {each for step in ready for each in step.touches}
        groups = locks.of_groups(self.now.state.inventory, touched)
        with locks.holding(self._paths, groups, reasons.being_changed(sorted(touched))):
            for step in map(
                self._in_time, list(phase(oneshot.look(self._settings), self._restore))
            ):
                if step.obstacles:
                    self.left.append(step)
                elif step.touches <= touched and drained.issuperset(step.takes):
                    self._apply(step)
                else:
                    problem = (
                        f"a pod may just have been granted {step.subject}, or the host has changed"
                    )
                    self.left.append(
                        replace(step, obstacles=(Reason(Cause.HELD, problem, "try again"),))
                    )
        self.now = oneshot.look(self._settings)

    def _in_time(self, step: Step) -> Step:
        return step if step.obstacles else replace(step, obstacles=self._attempts.why_not_yet(step))

    def _drain(self, steps: Sequence[Step]) -> set[str]:
        """Returns the devices that `serve` will grant to no further pod."""
        if not (wanted := draining(steps)):
            return set()
        makers.record(
            self._paths, draining={**state.load(self._paths, state.Prepared).draining, **wanted}
        )
        deadline = time.monotonic() + _DRAIN_SECONDS
        while locks.is_taken(self._paths, locks.SERVE):
            drained = set(state.load(self._paths, state.Served).drained)
            if drained >= wanted.keys() or time.monotonic() > deadline:
                return drained
            time.sleep(0.05)
        return set(wanted)

    def _apply(self, step: Step) -> None:
        assert step.change
        if not (isinstance(step.change, VfProbe) and self._has_made_vfs):
            self._tell(step.change)
        failure: tuple[Reason, ...] = ()
        try:
            _carry_out(self._paths, step.change)
        except rebind.Interrupted:
            raise
        except Refused as refusal:
            self.left.append(replace(step, obstacles=(failure := refusal.reasons)))
        self._has_made_vfs |= isinstance(step.change, VfChange)
        self._attempts.made(step, failure)


def draining(steps: Sequence[Step]) -> dict[str, str]:
    return {i: str(step.change).split("\n")[0] for step in steps for i in step.takes}


def end_drain(paths: Paths) -> None:
    with suppress(Refused):  # it counts only while we run
        makers.record(paths, draining={}, pending=())


def _carry_out(paths: Paths, change: Change) -> None:
    match change:
        case Rebinding(moves):
            rebind.apply(paths, moves, by_prepare=True)
        case VfChange():
            makers.set_vfs(paths, change)
            if change.giving_back:
                makers.forget_vfs(paths, change.parent)
        case VfProbe(parent):
            makers.probe_vfs(paths, parent)
        case Removal():
            makers.remove(paths, change)
        case Making():
            makers.make(paths, change)
