"""The product's decisions about retention, called in the order in which the plugin calls them."""

from functools import cached_property

from deviceplugin.core.devices.device import Group
from deviceplugin.core.devices.inventory import Inventory
from deviceplugin.core.offers import pools
from deviceplugin.core.retention import (
    assessment,
    entry,
    erasing,
    matching,
    orders,
    policies,
    updates,
)
from deviceplugin.core.retention.assessment import Situation
from deviceplugin.core.retention.orders import Action, Order
from deviceplugin.core.retention.records import DeviceKind
from deviceplugin.core.retention.states import Tenant
from deviceplugin.core.retention.visits import Users

TENANTS = "a", "b"


def inventory(devices, boot):
    groups = {d.group: Group(d.group, (d.id,), f"/dev/vfio/{d.group}") for d in devices if d.group}
    return Inventory({d.id: d for d in devices}, groups, has_control_node=True, boot_id=str(boot))


class Plugin:
    """The plugin after it has looked at a host, and has stored what it has learnt."""

    def __init__(self, records, host, config, owners=(), *, watches=False, users=None):
        rules = policies.rules(host, config, pools.assign(host, config, {}, frozenset()))
        unread = assessment.to_be_read(host, watches, ())
        self.situation = Situation(host, config, rules, users or Users(owners), unread)
        self.host = host
        matched = matching.match(records, self.situation.host, 0)
        self.records = assessment.with_policies_and_users(matched, self.situation, 0)

    @cached_property
    def standings(self):
        return assessment.read_standings(self.records, self.situation)

    def state(self, address):
        return self.standings[address].retention.state

    def _concerned(self, address, tenant):
        return entry.devices_with_a_say(
            tenant, [address, *self.host.parents(address)], self.standings
        )

    def admits(self, address, tenant):
        barred = (
            entry.why_barred(tenant, i, self.standings[i]) for i in self._concerned(address, tenant)
        )
        return not any(barred)

    def admitted(self, address):
        """The namespaces whose new pods may start on that device."""
        return {each for each in TENANTS if self.admits(address, Tenant("next", f"{each}/next"))}

    def after_gate(self, address, tenant):
        """The records once the gate has let that pod pass."""
        records = self.records
        for i in self._concerned(address, tenant):
            device, before = self.host.devices[i], self.standings[i].retention
            rule = self.situation.rules.get(i)
            after = entry.retention_after_start(
                tenant, device, self.host, before, rule, 0, may_borrow=True
            )
            records = updates.with_retention(records, device, self.host, after)
        return records

    def order(self, action, address, namespace=None):
        """The order of a person who looks at that device just now."""
        standing, serial = self.standings.get(address), self.host.devices[address].serial
        versions = frozenset([standing.version] if standing else [])
        return Order(action, "ada", namespace, versions, serial if action is Action.ERASE else None)

    def after_order(self, order, address):
        """The records once that is carried out; None if it is refused."""
        device, before = self.host.devices[address], self.standings.get(address)
        if not before or orders.why_not_ordered(order, device, before):
            return None
        owners = [owner.pod for owner in self.situation.users.owners if address in owner.members]
        return orders.carried_out(order, self.records, device, self.host, before, owners=owners)

    def consent(self, address):
        """Set if the eraser would erase that device."""
        policy = policies.declared_policy(self.host.devices[address], self.situation.config)
        return erasing.consent(self.standings.get(address), policy)

    def key(self, pods, asked=None):
        """The records, less their IDs and counts. `pods` gives the pods that matter their roles.

        `asked` is the standing that a request under way has seen.
        """
        records = self.records.records

        def of_retention(each):
            return each and (
                each.state,
                each.namespace,
                each.mixed,
                each.holds_data,
                each.pod and pods.get(each.pod, "ended"),
                bool(each.accounted),
                frozenset(pods[pod] for pod in each.accounted if pod in pods),
                each.loan and (each.loan.boot_id == self.host.boot_id, bool(each.loan.claim)),
                each.has_begun,
                each.by is None,
                of_retention(each.unless_named),
            )

        def of_record(each):
            is_asked = asked is not None and each.id == asked.record
            return (
                each.whereabouts,
                each.identity.serial or each.identity.serial is None,
                each.identity.place if each.is_here or is_found_by_place(each) else None,
                each.has_arrived,
                frozenset(each.expected_serials),
                len(each.may_be),
                frozenset(r.address if r.is_here else r.identity.serial for r in suspects(each)),
                frozenset((vf, of_retention(part)) for vf, part in each.parts()),
                is_asked and max(min(each.retention.changes - asked.retention.changes, 1), -2) + 3,
            )

        def is_found_by_place(record):
            return record.kind is not DeviceKind.DRIVE or record.identity.is_usb

        def suspects(record):
            return (each for each in records if each.id in record.may_be)

        keys = list(map(of_record, records))
        return frozenset((each, keys.count(each)) for each in keys), self.records.shared_serials
