"""Whether an NVMe drive can be erased whole and alone, and by which method.

The eraser asks this of a drive that it has just inspected. `doctor` asks it of the traits that were
noted when the drive's serial was read, and so can warn before the first tenant comes.

A Sanitize covers the whole drive. The other methods reach only the namespaces that they are given,
so they will not do for a drive that can keep data anywhere else. (A namespace is here NVMe's word
for a volume.) If the method that was asked for will not do, no other takes its place.
"""

from enum import StrEnum

from msgspec import Struct

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.drivetraits import DriveTraits
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.reasons import Cause, Reason, run
from deviceplugin.core.retention import retentionreasons
from deviceplugin.core.selection.resources import Config, EraseMethod

_HANGS_IN_SANITIZE = "SSDPEKNW"
"""Part of the model name of Intel's 660p, whose Sanitize has been reported never to end."""


class Technique(StrEnum):
    """The exact commands behind the values of `eraseMethod`, strongest first.

    The values are the names that a receipt gives.
    """

    CRYPTO_SANITIZE = "crypto sanitize"
    BLOCK_SANITIZE = "block sanitize"
    CRYPTO_FORMAT = "Format with setting 2"
    USER_DATA_FORMAT = "Format with setting 1"
    WRITE_ZEROES = "Write Zeroes"

    @property
    def method(self) -> EraseMethod:
        if self in (Technique.CRYPTO_SANITIZE, Technique.BLOCK_SANITIZE):
            return EraseMethod.SANITIZE
        return EraseMethod.ZEROES if self is Technique.WRITE_ZEROES else EraseMethod.FORMAT


class EraseTerms(Struct, frozen=True):
    """What bears on an erase, apart from the drive's own traits."""

    method: EraseMethod = EraseMethod.AUTO
    is_single_port: bool = False
    """The resource's `singlePort`: a person has said that nothing else reaches the drive."""
    has_twin: bool = False
    """Another device of this node shows the same serial, as the drive's second port would."""


class EraseObstacle(Struct, frozen=True):
    """Why a drive cannot be erased on some terms."""

    problem: str
    remedy: str | None = None
    """The edit of its resource that would let us erase it. None if no edit would."""

    def as_reason(self, device_id: str) -> Reason:
        """The obstacle as the failure of an erase, which a person then has to order again."""
        remedy = retentionreasons.remedy_without_our_erase(device_id)
        if self.remedy:
            remedy = f"{self.remedy}; then {run(f'release {device_id} --erase')}"
        return Reason(Cause.UNSUPPORTED, self.problem, remedy)


def terms_for(
    drive: Device, host: Inventory, config: Config, ordered: EraseMethod | None
) -> EraseTerms:
    """The terms of this drive's erase. `ordered` is the method that a person has asked for."""
    resource = config.resource_for(drive)
    return EraseTerms(
        method=ordered or (resource.erase_method if resource else EraseMethod.AUTO),
        is_single_port=bool(resource and resource.single_port),
        has_twin=len(host.with_serial(drive.serial)) > 1,
    )


def choose(traits: DriveTraits, terms: EraseTerms) -> Technique | EraseObstacle:
    """The strongest technique of the wanted method, or why that cannot erase the drive."""
    if traits.problem:
        return EraseObstacle(traits.problem)
    if obstacle := _why_shared(traits, terms):
        return obstacle
    offered = _techniques(traits)
    if not offered:
        return EraseObstacle("it has neither sanitize, Format nor Write Zeroes")

    wanted = [each for each in offered if _is_wanted(each, traits, terms.method)]
    if wanted:
        problem = why_not_whole(wanted[0], traits)
        if not problem:
            return wanted[0]
    elif terms.method is EraseMethod.AUTO:
        problem = "it has only sanitize, which is known to hang on its model"
    else:
        problem = f"it does not have the method {terms.method}"
    return EraseObstacle(problem, _remedy_by_method(traits))


def _why_shared(traits: DriveTraits, terms: EraseTerms) -> EraseObstacle | None:
    """An erase through one controller destroys what another one serves, on whatever machine."""
    if traits.is_vf:
        return EraseObstacle("it is a VF, which may share its storage with others")
    if traits.serves_other_controllers is False:
        return None
    if terms.has_twin:
        return EraseObstacle("it may share its storage with another device of this node")
    if terms.is_single_port:
        return None
    problem = "it may share its storage with another controller, as through a second port"
    remedy = "if no other machine is wired to the drive, write `singlePort: true` in its resource"
    return EraseObstacle(problem, remedy)


def _techniques(traits: DriveTraits) -> list[Technique]:
    has = {
        Technique.CRYPTO_SANITIZE: traits.has_crypto_sanitize,
        Technique.BLOCK_SANITIZE: traits.has_block_sanitize,
        Technique.CRYPTO_FORMAT: traits.has_format and traits.has_crypto_format,
        Technique.USER_DATA_FORMAT: traits.has_format,
        Technique.WRITE_ZEROES: traits.has_write_zeroes,
    }
    return [technique for technique in Technique if has[technique]]


def _is_wanted(technique: Technique, traits: DriveTraits, method: EraseMethod) -> bool:
    if method is EraseMethod.AUTO:
        return not _may_hang(technique, traits)
    return technique.method is method


def _may_hang(technique: Technique, traits: DriveTraits) -> bool:
    return technique.method is EraseMethod.SANITIZE and _HANGS_IN_SANITIZE in traits.model


def why_not_whole(technique: Technique, traits: DriveTraits) -> str | None:
    """Why this technique would leave a part of the drive unerased or unchecked, if it would."""
    if technique.method is EraseMethod.SANITIZE:
        return None
    if traits.has_room_outside_namespaces:
        return "it has room outside its namespaces, which only a sanitize would reach"
    if not traits.has_namespace:
        return "it has no namespace to erase through, and only a sanitize needs none"
    if traits.unwritable_namespaces:
        nsid = traits.unwritable_namespaces[0]
        return f"its namespace {nsid} is zoned or of another kind that only a sanitize would erase"
    return None


def _remedy_by_method(traits: DriveTraits) -> str | None:
    """The `eraseMethod` under which the drive could be erased, if there is one."""
    whole = [each for each in _techniques(traits) if not why_not_whole(each, traits)]
    if safe := [each for each in whole if not _may_hang(each, traits)]:
        return f"write `eraseMethod: {safe[0].method}` in its resource"
    if whole:
        return "to risk that its sanitize hangs, write `eraseMethod: sanitize` in its resource"
    return None
