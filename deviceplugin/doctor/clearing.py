"""What `quarantine --clear` says of each device afterwards, in both programs.

A clear can leave a device out of service: it is still dead, or the quarantine is that of another
member of its group. So the words go by the device as it is described after the clear.
"""

from collections.abc import Collection, Mapping
from typing import Any

from deviceplugin.core import reasons
from deviceplugin.core.holds import EFFECTS, Hold, HoldKind
from deviceplugin.core.reasons import Cause

_IN_SERVICE = None, Cause.OWNED, Cause.HELD, Cause.COMPANION, Cause.NOT_SELECTED
"""The `cause` of a device that is sound, and at most has a holder or is not offered by itself."""


def outcome(had: Collection[str], described: Mapping[str, Any] | None) -> str:
    """The words that follow the device's name. `had` has the kinds of its own earlier holds."""
    why = why_still_out(described) if described else None
    if HoldKind.QUARANTINE in had:
        done = "is no longer quarantined"
        return f"{done}, but stays out of service: {why}" if why else done
    if HoldKind.FAULT in had:
        return f"stays out of service: {why}" if why else "is back in service"
    if why:
        return f"has no quarantine of its own, and stays out of service: {why}"
    return "was not quarantined"


def why_still_out(described: Mapping[str, Any]) -> str | None:
    """Why no new pod gets the device, unless that is only because somebody has it."""
    if described["cause"] not in _IN_SERVICE:
        return str(described["reason"])
    # The reason of a device that is not offered, such as a GPU's audio, tells of no hold.
    for hold in described["holds"]:
        if hold["kind"] in EFFECTS and EFFECTS[hold["kind"]].ends_by_clear:
            covering = Hold(HoldKind(hold["kind"]), hold["device"], hold["reason"])
            return str(reasons.on_hold(covering))
    return None
