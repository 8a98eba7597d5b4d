"""The order of `prepare`'s work. Each phase is planned on the host that the one before has left."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from deviceplugin.core.devices import devicereasons
from deviceplugin.core.devices.device import Device
from deviceplugin.core.reasons import Reason
from deviceplugin.core.state.hostfacts import HostFacts
from deviceplugin.plans import assignedcards, cards, driverphases, serials, vfs
from deviceplugin.plans.steps import Step

Phase = Callable[[HostFacts, bool], Iterator[Step]]
"""Plans one kind of change. Its arguments are a look, and whether `--restore` was given."""


def _unread_cards(now: HostFacts, restore: bool) -> Iterator[Step]:
    """Names each card that cannot be read, since there is no telling whether it is as declared."""
    inventory = now.state.inventory
    if not (restore or any(resource.prepare for resource in now.state.config.resources)):
        return
    first_unread_of_card: dict[str, Device] = {}
    for device in inventory.devices.values():
        if device.problem:
            first_unread_of_card.setdefault(inventory.card_of(device.id), device)
    for card, device in sorted(first_unread_of_card.items()):
        yield Step(card, obstacles=(devicereasons.unreadable(device, device),))


def _sparing_unread(phase: Phase) -> Phase:
    """The same phase, but a step that touches an unreadable card has that as its only obstacle."""

    def steps(now: HostFacts, restore: bool) -> Iterator[Step]:
        for step in phase(now, restore):
            reason = _why_unread(step, now)
            yield replace(step, obstacles=(reason,)) if reason else step

    return steps


def _why_unread(step: Step, now: HostFacts) -> Reason | None:
    for device_id in sorted(step.touches):
        device = now.state.inventory.devices.get(device_id)
        if device and (reason := now.why_unread(device)):
            return reason
    return None


_CHANGES: Sequence[Phase] = (
    assignedcards.removals,
    assignedcards.returns,
    assignedcards.once_cleared(cards.removals),
    assignedcards.once_cleared(driverphases.returns),
    assignedcards.once_cleared(vfs.vf_counts),
    assignedcards.once_cleared(driverphases.bindings),
    vfs.probes,  # after the bindings, so that the host's drivers get only the VFs that are left
    assignedcards.once_cleared(cards.creations),
)
PHASES: Sequence[Phase] = (
    _sparing_unread(serials.identifications),  # first, since a selector may ask for a serial
    *map(_sparing_unread, _CHANGES),
    _unread_cards,
    assignedcards.unfinished,
)


def changes_to_cards(now: HostFacts) -> list[Step]:
    """The steps that still lie between the cards with a goal and those goals."""
    steps = (step for phase in _CHANGES for step in _sparing_unread(phase)(now, False))
    return [step for step in steps if assignedcards.card_of_step(step, now)]


def outlook(now: HostFacts, restore: bool) -> list[Step]:
    """The steps of every phase, all planned on the host as it is now.

    So a step that only an earlier one would make possible is missing, such as binding a new VF.
    """
    return [step for phase in PHASES for step in phase(now, restore)]
