"""Retention's part in the gate: whether a pod may start on a device, and what is then noted."""

from collections.abc import Iterable

from msgspec.structs import replace

from deviceplugin.core.devices.device import Device
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.reasons import Reason
from deviceplugin.core.retention import retentionreasons, states
from deviceplugin.core.retention.policies import ReclaimRule
from deviceplugin.core.retention.records import DataState, Loan, Retention, Standing
from deviceplugin.core.retention.standing import Standings
from deviceplugin.core.retention.states import Happening, Tenant, Trigger
from deviceplugin.core.selection.resources import Policy


def devices_with_a_say(
    tenant: Tenant, device_ids: Iterable[str], standings: Standings
) -> list[str]:
    """The devices, among those that a pod would reach, whose retention has a say in its start."""
    return [
        device_id
        for device_id in sorted(device_ids)
        if device_id in standings and _has_a_say(standings[device_id], tenant)
    ]


def _has_a_say(standing: Standing, tenant: Tenant) -> bool:
    return not standing.is_open and not states.may_restart(tenant, standing.retention)


def is_namespace_unchecked(tenant: Tenant, standing: Standing) -> bool:
    """Whether the API server has failed to say if this is the namespace that the data is from."""
    retention = standing.retention
    is_its_own = retention.state is DataState.RETAINED and retention.namespace == tenant.namespace
    return is_its_own and bool(retention.namespace_uid) and tenant.namespace_uid == ""


def why_barred(tenant: Tenant, device_id: str, standing: Standing) -> Reason | None:
    """Why the data on a device keeps this pod from starting on it. None if the pod may start."""
    retention = standing.retention
    if _is_from_namesake(tenant, retention):
        retention = states.after(retention, Happening(Trigger.NAMESPACE_DELETED))
    if states.admits(retention, tenant, standing.kept_for) and not standing.needs_serial:
        return None
    if retention.state is DataState.LENT:
        return retentionreasons.to_be_erased(device_id)
    hold = retentionreasons.hold(device_id, replace(standing, retention=retention))
    assert hold  # only a device that any pod may have is without one
    return retentionreasons.on_hold(hold, standing)


def _is_from_namesake(tenant: Tenant, retention: Retention) -> bool:
    """Whether the pod's namespace has the name of the data's, but is known to be a later one."""
    if not (tenant.namespace_uid and retention.namespace_uid):
        return False
    has_same_name = tenant.namespace == retention.namespace
    return has_same_name and tenant.namespace_uid != retention.namespace_uid


def retention_after_start(
    tenant: Tenant,
    device: Device,
    host: Inventory,
    before: Retention,
    rule: ReclaimRule | None,
    now: float,
    *,
    may_borrow: bool,
) -> Retention:
    """The device's retention once the pod has it.

    By taking a free drive under `erase`, a pod consents to the erase. `may_borrow` is false for a
    pod that gives no such consent, or whose end we could not see.
    """
    policy = rule.policy if rule else None
    if before.state is DataState.FREE and policy is Policy.REUSE:
        return states.after(before, Happening(Trigger.POLICY_IS_REUSE, now))
    took = Happening(
        Trigger.POD_TOOK,
        now,
        namespace=tenant.namespace,
        namespace_uid=tenant.namespace_uid or None,
        pod=tenant.pod,
        accounts_for=[tenant.pod],
        until_reboot=bool(rule and rule.until_reboot),
    )
    can_be_erased = policy is Policy.ERASE and not retentionreasons.why_not_erasable(device)
    is_blank = before.state is DataState.FREE
    is_same_claim = before.state is DataState.LENT and states.admits(before, tenant, None)
    if may_borrow and tenant.name and can_be_erased and (is_blank or is_same_claim):
        loan = Loan(tenant.name, host.boot_id, tenant.claim)
        return states.after(before, replace(took, trigger=Trigger.POD_BORROWED, loan=loan))
    return states.after(before, took)
