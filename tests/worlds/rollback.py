"""Release 0.3.0's own decisions, taken from the repository's history, in a world of `bays`."""

import importlib
import subprocess
import sys
from types import SimpleNamespace

import msgspec
from msgspec.structs import replace

from deviceplugin.core.retention import assessment, export, older
from tests.support import TOP
from tests.worlds.plugin import TENANTS

PACKAGE = "deviceplugin_0_3_0"
COMMIT = "2b2d080"


class OldRelease:
    def __init__(self, directory):
        """Unpacks that release's `core` there, under a package name of its own."""
        unpack = f"git -C {TOP} archive {COMMIT}:deviceplugin --prefix={PACKAGE}/ core | tar -x"
        rename = f"sed -i 's/from deviceplugin\\./from {PACKAGE}./' {PACKAGE}/core/*.py"
        subprocess.run(["bash", "-ec", f"{unpack}; {rename}"], cwd=directory, check=True)
        sys.path.insert(0, str(directory))
        names = "records", "resources", "retention", "tenancies", "usage"
        modules = {name: importlib.import_module(f"{PACKAGE}.core.{name}") for name in names}
        sys.path.remove(str(directory))
        self._old = SimpleNamespace(**modules)

    def _assess(self, world):
        """Our records as they are stored, and what 0.3.0 makes of their export."""
        old, plugin = self._old, world.plugin
        ours = assessment.ready_to_store(plugin.records, plugin.situation)
        exported = msgspec.json.encode(export.exported(ours))
        stored = msgspec.json.decode(exported, type=tuple[old.records.Tenancy, ...])
        policy = old.resources.Policy(world.policy)
        selectors = world.config.resources[0].selectors
        resource = old.resources.Resource("", selectors, retain_for=world.setting.kept_for)
        rules = dict.fromkeys(world.host.devices, old.tenancies.Rule(policy, resource))
        past = old.tenancies.Past(stored, world.owners)
        return ours, old.tenancies.assess(past, world.host, rules, old.usage.Usage())

    def check(self, world):
        _, found = self._assess(world)
        for address in world.host.devices:
            tenancy = found.in_force.get(address)
            assert not (tenancy and tenancy.erasure), "0.3.0 would erase"
            ours = world.plugin.standings[address].retention
            # A lent drive is exported as retained, so its own namespace keeps its data.
            borrower = {ours.namespace} if ours.loan else set()
            for namespace in set(TENANTS) - world.plugin.admitted(address) - borrower:
                tenant = self._old.retention.Tenant("next", namespace)
                assert self._old.retention.why_barred(tenant, address, tenancy), "0.3.0 would leak"

    def round_trip(self, world):
        """0.3.0 writes the file as it sees it, and then we come back."""
        ours, found = self._assess(world)
        written = msgspec.json.encode(found.records())
        theirs = msgspec.json.decode(written, type=tuple[export.ExportedRecord, ...])
        after = replace(world, stored=older.imported(ours, theirs, world.host, older.Predecessor()))
        for address in world.host.devices:
            if namespace := world.plugin.standings[address].retention.namespace:
                kept = after.plugin.standings[address].retention.namespaces
                assert namespace in kept, "a retention is lost by a rollback"
        return after
