"""The remedies for a ResourceClaim that cannot be prepared."""

from tests.drakubelet import Driver
from tests.remedies.pci import GPU, declare, gpus
from tests.remedies.table import Trouble, row
from tests.support import background, logged

OWNED = "core.handoff.holderreasons.owned"
VM = {"apiGroup": "kubevirt.io", "resource": "virtualmachines", "name": "vm", "uid": "vm-uid"}
_PATIENCE_SECONDS = 3


def _serve_by_dra(rig, api):
    rig.host.add(GPU, group=1)
    declare(rig, gpus(api="dra"))
    rig.kubelet.start()
    rig.serve(f"--kubeconfig={api.kubeconfig}")
    return Driver(rig)


def _run_old_pod(rig, api, driver):
    """Starts the pod `old-pod` with the claim `old`, and returns that claim's status."""
    status = api.allocate("old", [GPU], "old-pod")
    assert not driver.prepare("old").error
    rig.host.start_pod("old-pod")
    return status


def _prepared_after(driver, step):
    """Kubelet cannot prepare the claim `new`, and has to succeed after `step`."""

    def follow(remedy):
        step(remedy)
        assert not driver.prepare("new").error

    return Trouble(lambda: driver.prepare("new", _PATIENCE_SECONDS).error, follow)


@row(OWNED, problem="name-of-old-pod", remedy="it is free when that pod and its claim have let go")
def device_of_an_earlier_claim(rig, api):
    driver = _serve_by_dra(rig, api)
    _run_old_pod(rig, api, driver)
    api.allocate("new", [GPU], "pod")

    def let_go(_):
        rig.host.end_pod("old-pod")
        del api.claims["old"]

    return _prepared_after(driver, let_go)


@row(
    OWNED,
    problem="virtualmachines.kubevirt.io/vm",
    remedy="it is free when that entry has left the claim's reservedFor",
)
def claim_that_is_reserved_for_a_stopped_vm(rig, api):
    driver = _serve_by_dra(rig, api)
    status = _run_old_pod(rig, api, driver)
    status["reservedFor"] = [VM]
    rig.host.end_pod("old-pod")
    assert driver.unprepare("old") == ""
    api.allocate("new", [GPU], "pod")
    return _prepared_after(driver, lambda _: status["reservedFor"].clear())


@row(
    "core.handoff.holderreasons.superseded",
    problem="was allocated again while this pod waited",
    remedy="if the pod still exists, kubelet will ask again",
)
def claim_that_changes_while_it_waits(rig, api):
    driver = _serve_by_dra(rig, api)
    _run_old_pod(rig, api, driver)
    api.allocate("new", [GPU], "deleted")
    calls = [background(driver.prepare, "new")]
    logged(rig, "name-of-deleted waits")
    api.allocate("new", [GPU], "pod")
    rig.host.end_pod("old-pod")
    assert driver.unprepare("old") == ""

    def ask_again(_):
        calls.append(background(driver.prepare, "new"))
        assert not calls[-1].result().error

    return Trouble(lambda: calls[-1].result().error, ask_again)


ORDINARY = "re-create the pod with an ordinary claim of its own"
RECREATE = "if the pod still exists, re-create it, and its claim if that is gone"


def _recreated(rig, api):
    """The claim `new` is refused. A new pod then comes with a sound claim of that name."""
    return _prepared_after(_serve_by_dra(rig, api), lambda _: api.allocate("new", [GPU], "next"))


@row("dra.claims._bad_claim", problem="asks for adminAccess", remedy=ORDINARY)
def claim_with_admin_access(rig, api):
    api.allocate("new", [GPU], "pod", adminAccess=True)
    return _recreated(rig, api)


@row("dra.claims._bad_claim", problem="is reserved for several pods", remedy=ORDINARY)
def claim_of_two_pods(rig, api):
    api.allocate("new", [GPU], "one", "two")
    return _recreated(rig, api)


@row("dra.claims._outdated_claim", problem="does not exist", remedy=RECREATE)
def deleted_claim(rig, api):
    return _recreated(rig, api)


@row("dra.claims._outdated_claim", problem="is reserved for no pod", remedy=RECREATE)
def claim_that_has_lost_its_pod(rig, api):
    api.allocate("new", [GPU])
    return _recreated(rig, api)
