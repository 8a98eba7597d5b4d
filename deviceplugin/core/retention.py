"""Who may start on a device that holds data, and what a person can order about that.

The namespace is the owner: a VM gets a new pod at each start, and names can be copied.
"""

from collections.abc import Iterable, Mapping
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.core import datareasons, tenancies
from deviceplugin.core.devices import Device, Inventory
from deviceplugin.core.reasons import Cause, Reason, changed_since, run
from deviceplugin.core.records import Erasure, Tenancy
from deviceplugin.core.resources import Policy
from deviceplugin.core.tenancies import Rule, Rules


class Tenant(Struct, frozen=True):
    """Who asks, as far as that is certain."""

    pod: str | None = None
    namespace: str | None = None
    namespace_uid: str | None = None
    """Empty if the API server should have told it, and has not."""
    is_restart: bool = False
    """It is whichever pod passed last."""


class Action(StrEnum):
    RETAIN = "retain"
    KEEP_DATA = "keep-data"
    ERASE = "erase"


class Order(Struct, frozen=True):
    action: Action
    by: str
    namespace: str | None = None
    seen: float | None = None
    """The latest change that its author knew of."""
    serial: str | None = None


def is_back(tenant: Tenant, tenancy: Tenancy | None) -> bool:
    """Whether this very pod is the last that was let onto the device."""
    if not tenancy or not tenancy.pod or (tenancy.erasure and tenancy.erasure.progress):
        return False
    return tenant.is_restart or tenancy.pod == tenant.pod


def concerned(
    tenant: Tenant, device_ids: Iterable[str], in_force: Mapping[str, Tenancy], rules: Rules
) -> list[str]:
    """Those for which the namespace counts."""
    return [
        i
        for i in sorted(device_ids)
        if (i in rules and rules[i].policy is not Policy.REUSE)
        or (i in in_force and not in_force[i].is_free)
        if not is_back(tenant, in_force.get(i))
    ]


def why_barred(tenant: Tenant, device_id: str, tenancy: Tenancy | None) -> Reason | None:
    if not tenancy or not (hold := datareasons.hold(device_id, tenancy)):
        return None
    if tenancy.erasure and not tenancy.erasure.due:
        return datareasons.to_be_erased(device_id)
    if tenancy.doubt or tenancy.erasure or tenancy.namespace != tenant.namespace:
        return datareasons.on_hold(hold)
    if not tenancy.namespace_uid or tenant.namespace_uid in (None, tenancy.namespace_uid):
        return None
    if not tenant.namespace_uid:
        return datareasons.unchecked_namespace(device_id)
    gone = replace(tenancy, doubt=datareasons.orphaned(tenancy.namespace or ""))
    return why_barred(tenant, device_id, gone)


def entered(
    tenant: Tenant,
    device: Device,
    host: Inventory,
    before: Tenancy | None,
    rule: Rule | None,
    now: float,
) -> Tenancy:
    """The record once that pod has passed. A pod consents to an erase by taking a free drive."""
    record = before or tenancies.blank(device, host)
    if record.is_free:
        erases = rule and rule.policy is Policy.ERASE and not why_not_erasable(device)
        record = replace(
            record,
            namespace=tenant.namespace,
            erasure=_consent(device, host) if erases else None,
            until_reboot=bool(rule and rule.until_reboot),
            by=None,
            since=now,
        )
    uid = record.namespace_uid or tenant.namespace_uid or None
    return tenancies.with_pod(replace(record, namespace_uid=uid, served=True), tenant.pod, now)


def _consent(device: Device, host: Inventory, by: str | None = None) -> Erasure:
    return Erasure(device.serial or "", tenancies.binding(device, host), by, due=bool(by))


def why_not_erasable(device: Device) -> Reason | None:
    other_way = f"erase it from a VM, and then {run(f'release {device.id} --keep-data')}"
    if not device.is_nvme:
        problem, remedy = "is no NVMe drive, and we can erase nothing else", other_way
    elif device.parent:
        problem, remedy = "is a VF, which may share its storage with others", other_way
    elif not device.vfio:
        problem, remedy = "is not on VFIO, through which we erase", run(f"bind {device.id}")
    elif not device.serial:
        problem, remedy = "has shown no serial, which an erase names", run(f"selftest {device.id}")
    else:
        return None
    return Reason(Cause.UNSUPPORTED, f"{device.id} {problem}", remedy)


def why_not_ordered(order: Order, device: Device, before: Tenancy | None) -> Reason | None:
    is_late = order.seen is not None and before and before.changed > order.seen
    if is_late or order.serial not in (None, device.serial):
        return changed_since(device.id)
    return why_not_erasable(device) if order.action is Action.ERASE else None


def ordered(
    order: Order,
    device: Device,
    host: Inventory,
    before: Tenancy | None,
    owners: Iterable[str],
    now: float,
) -> Tenancy:
    """`owners` are the pods that have had it. A person has now taken them into account."""
    before = before or tenancies.blank(device, host)
    record = tenancies.blank(
        device, host, by=order.by, since=now, changed=before.changed, served=before.served
    )
    if order.action is Action.RETAIN:
        record = replace(record, namespace=order.namespace)
    elif order.action is Action.ERASE:
        consent = _consent(device, host, order.by)
        record = replace(record, namespace=before.namespace, erasure=consent)
    for pod in (*before.accounted, *owners, None):
        record = tenancies.with_pod(record, pod, now)
    return record
