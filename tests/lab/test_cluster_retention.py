"""A tenant's data on a real NVMe controller, on both APIs."""

import json
import re
import subprocess
import sys

import pytest

from tests.lab.cluster import pod_spec
from tests.lab.conftest import DRIVE
from tests.lab.guest import INSIDE, PYTHON, eventually
from tests.lab.releases import BEFORE_RETENTION
from tests.support import TOP, config, flat, resource

NAME, V1 = "example.com/drive", "resource.k8s.io/v1"
WRITTEN, KEPT, BLANK = "secrets: 1 1 1", "secrets: 1 1", "secrets: 0 0 0"
slow = pytest.mark.slow


class Tenants:
    def __init__(self, cluster, api, **settings):
        self._cluster, self._api = cluster, api
        declared = resource(NAME, {"serial": "tenant"}, api=api, prepare=True, **settings)
        cluster.sh(f"lab-bind vfio-pci {DRIVE}")
        cluster.install(
            {"cluster": {"enabled": True}, "prepare": {"watch": True}, "resources": [declared]}
        )
        wanted = {"name": "drive", "exactly": {"deviceClassName": "example-com-drive.vfio.local"}}
        for namespace in "team-a", "team-b":
            cluster.namespace(namespace)
            claim = {"spec": {"devices": {"requests": [wanted]}}}
            cluster.make(V1, "ResourceClaimTemplate", "own", claim, namespace=namespace)
        eventually(lambda: self.drive.get("serial") == "tenant" and self.drive["resource"])
        cluster.sh(f"kubectl vfio release lab {DRIVE} --keep-data -y --timeout 200")

    @property
    def drive(self):
        found = self._cluster.api("GET", "/apis/vfio.local/v1alpha1/vfionodes/lab", also=[404])
        devices = (
            found["status"].get("devices", []) if isinstance(found.get("status"), dict) else []
        )
        return {"resource": None} | next((each for each in devices if each["id"] == DRIVE), {})

    def pod(self, namespace, *actions, restart="Never"):
        wants = {"claim": {"resourceClaimTemplateName": "own"}} if self._api == "dra" else {}
        uses = (f"/usr/bin/{PYTHON} {INSIDE}/disk.py {DRIVE} {action}" for action in actions)
        return self._cluster.pod(
            actions[0],
            {NAME: 1},
            then=f"exec 3>&-; {'; '.join(uses)}",
            namespace=namespace,
            restart=restart,
            grace=1,
            shares=True,
            **wants,
        )

    def temporary_pod(self, namespace):
        """As KubeVirt runs before a VM: it has the VM's devices, ends at once, and is deleted."""
        wants = {"claim": {"resourceClaimTemplateName": "own"}} if self._api == "dra" else {}
        pod = self._cluster.pod(
            "temporary", {NAME: 1}, opens=False, then="exit 0", namespace=namespace, **wants
        )
        eventually(lambda: pod.status["phase"] == "Succeeded")
        pod.delete()
        eventually(lambda: not self._cluster.exists(pod))

    def visit(self, namespace, action):
        pod = self.pod(namespace, action).started()
        self.leave(pod)
        return pod.output

    def leave(self, pod):
        pod.delete()
        eventually(lambda: not self.drive.get("pod") and not self._cluster.exists(pod))


@pytest.fixture(params=["device-plugin", pytest.param("dra", marks=slow)])
def api(request):
    return request.param


def test_a_strangers_pod_waits_until_the_drive_has_been_erased(bare_cluster, api):
    cluster, tenants = bare_cluster, Tenants(bare_cluster, api)
    assert WRITTEN in tenants.visit("team-a", "write")
    assert KEPT in tenants.visit("team-a", "read")
    stranger = tenants.pod("team-b", "read").waits()
    eventually(lambda: "another namespace's data" in stranger.events)
    assert "team-a" not in stranger.events
    cluster.sh("kubectl vfio release --retained-for team-a --erase -y --timeout 500", 600)
    assert BLANK in stranger.started().output


def refusal_of_stranger(cluster, tenants, api):
    """What a pod of team-b is told. Under DRA it is the pod's claim that is refused."""
    if api == "dra":
        stranger = tenants.pod("team-b", "read")
        return eventually(lambda: "denied" in stranger.events and stranger.events)
    manifest = {"metadata": {"name": "stranger"}, "spec": pod_spec({NAME: 1})}
    return cluster.api("POST", "/api/v1/namespaces/team-b/pods", manifest, also=[403])["message"]


def erase_with_receipt(cluster, *options):
    said = cluster.sh(
        f"kubectl vfio release {' '.join(options)} --erase --wait -y 2>/dev/null", 600
    )
    receipt = flat(said[said.index("Receipt") : said.index("Erased:")])
    assert "Serial: tenant Model: QEMU NVMe Ctrl (8086:5845) Data of: team-a" in receipt
    assert "Result: erased, and checked" in receipt
    return receipt


def test_a_pinned_drive_refuses_a_stranger_and_its_erase_has_a_receipt(bare_cluster, api):
    cluster, tenants = bare_cluster, Tenants(bare_cluster, api, retainFor="team-a")
    said = refusal_of_stranger(cluster, tenants, api)
    assert "is kept for another namespace" in said and "team-a" not in said
    tenants.temporary_pod("team-a")
    assert WRITTEN in tenants.visit("team-a", "write")
    assert "Write Zeroes" in erase_with_receipt(cluster, "--retained-for team-a --method zeroes")
    assert BLANK in tenants.visit("team-a", "read")
    eventually(lambda: "DriveErased" in cluster.sh("kubectl get events"))
    assert '"serial": "tenant"' in cluster.log


@slow
def test_the_history_repeats_a_receipt_after_a_reboot(bare_cluster):
    cluster, tenants = bare_cluster, Tenants(bare_cluster, "device-plugin", retainFor="team-a")
    assert WRITTEN in tenants.visit("team-a", "write")
    receipt = erase_with_receipt(cluster, "lab", DRIVE)
    cluster.reboot()
    # Without its report, the receipt can only come from the node's own disk.
    cluster.api("DELETE", "/apis/vfio.local/v1alpha1/vfionodes/lab")
    eventually(lambda: tenants.drive.get("serial"), 400)
    assert receipt in flat(cluster.sh("kubectl vfio history --serial tenant 2>/dev/null"))


@slow
def test_under_erase_a_temporary_pod_neither_strands_the_drive_nor_holds_up_its_vm(
    bare_cluster, api
):
    tenants = Tenants(bare_cluster, api, reclaimPolicy="erase")
    tenants.temporary_pod("team-a")
    assert WRITTEN in tenants.visit("team-a", "write")
    assert BLANK in tenants.visit("team-b", "read")


@slow
def test_no_restart_lets_a_stranger_in_and_the_history_outlasts_a_reboot(bare_cluster, api):
    cluster, tenants = bare_cluster, Tenants(bare_cluster, api)
    assert WRITTEN in tenants.visit("team-a", "write")
    stranger = tenants.pod("team-b", "read").waits()

    def is_refused_again():
        before = cluster.log.count("refused pod team-b")
        eventually(
            lambda: (
                cluster.log.count("refused pod team-b") > before
                or stranger.status["phase"] == "Failed"
            ),
            400,
        )
        assert not stranger.output

    cluster.sh("lab-cluster stop-kubelet; lab-cluster start-kubelet")
    is_refused_again()
    cluster.end(cluster.plugin_pid)
    is_refused_again()
    cluster.reboot()
    eventually(lambda: cluster.run("pgrep -f '^/opt/venv/bin/python.* serve'")[0] == 0, 400)
    is_refused_again()
    tenants.leave(stranger)
    assert KEPT in tenants.visit("team-a", "read") and not stranger.output
    cluster.sh(f"kubectl vfio quarantine lab {DRIVE} --reason worn --timeout 200")
    found = json.loads(cluster.sh(f"kubectl vfio history lab {DRIVE} -o json 2> /dev/null"))[
        "history"
    ]
    assert [each["namespace"] for each in found if each["event"] == "owner"][-2:] == ["team-a"] * 2
    assert (found[-1]["event"], found[-1]["by"]) == ("quarantine", "admin")
    cluster.sh(f"kubectl vfio quarantine lab {DRIVE} --clear --timeout 200")


@slow
def test_under_erase_tenants_take_turns_and_the_eraser_may_be_killed(bare_cluster, api):
    cluster, tenants = bare_cluster, Tenants(bare_cluster, api, reclaimPolicy="erase")
    first = tenants.pod("team-a", "write").started()
    record = "/var/lib/vfio-device-plugin/retained-data.json"
    eraser = cluster.sh("pgrep -f '^/opt/venv/bin/python.* prepare'").strip()
    script = f"until grep -q hasBegun {record}; do :; done; kill -9 {eraser}; cp {record} killed"
    cluster.spawn(f"bash -c '{script}'", "/run/killer.log")
    assert WRITTEN in first.output
    first.delete()
    assert "hasBegun" in eventually(lambda: cluster.read("/root/killed"))
    assert BLANK in tenants.visit("team-b", "read")
    assert WRITTEN in tenants.visit("team-b", "write")
    assert BLANK in tenants.visit("team-a", "read")
    eventually(lambda: tenants.drive["state"] == "free" and "retainedFor" not in tenants.drive)


@slow
def test_a_borrower_keeps_its_data_without_a_sandbox_and_its_pool_comes_clean_after_a_reboot(
    bare_cluster, api
):
    cluster, tenants = bare_cluster, Tenants(bare_cluster, api, reclaimPolicy="erase")
    pod = tenants.pod("team-a", "read", "write", restart="Always").started()
    assert WRITTEN in pod.output
    eventually(lambda: tenants.drive["dataState"] == "lent")

    # With the runtime stopped, the cgroup stays empty while kubelet goes on listing the pod.
    cgroup = f"$(find /sys/fs/cgroup -type d -name '*pod{pod.uid.replace('-', '_')}.slice')"
    runtime = cluster.sh("systemctl show --property MainPID --value containerd").strip()
    cluster.sh(f"kill -STOP {runtime}; echo 1 > {cgroup}/cgroup.kill")
    try:
        eventually(lambda: "populated 0" in cluster.sh(f"cat {cgroup}/cgroup.events"))
        if api == "device-plugin":  # a prepared claim holds on for its pod
            eventually(lambda: not tenants.drive.get("pod"))
        assert tenants.drive["dataState"] == "lent"
    finally:
        cluster.sh(f"kill -CONT {runtime}")
    eventually(lambda: pod.output.count("started") == 2, 400)
    _, _, read_after_restart, _ = re.findall("secrets: .*", pod.output)
    assert KEPT in read_after_restart
    assert "erasing" not in cluster.log

    cluster.reboot()
    if api == "dra":  # there the pod comes back, with its UID and its claim
        assert KEPT in re.findall("secrets: .*", pod.started().output)[0]
        pod.delete()
    eventually(lambda: "has been erased by" in cluster.log, 600)
    eventually(lambda: (tenants.drive["dataState"], tenants.drive["state"]) == ("free", "free"))
    assert BLANK in tenants.visit("team-b", "read")


@slow
def test_an_upgrade_from_0_2_0_keeps_a_stopped_vms_drive_for_it(bare_cluster):
    cluster, declared = bare_cluster, resource(NAME, {"address": DRIVE})
    cluster.stop_plugin()
    source = f"{cluster.shared}/last.zip"
    subprocess.run(["git", "-C", TOP, "archive", "-o", source, BEFORE_RETENTION], check=True)
    cluster.sh(f"rm -rf /var/{{lib,run}}/vfio-device-plugin; lab-bind vfio-pci {DRIVE}")
    cluster.write("config.yaml", config(declared))
    serve = f"env PYTHONPATH={source} {sys.executable} -m deviceplugin serve --config config.yaml"
    last = cluster.spawn(serve, "/run/last.log")
    cluster.namespace("team-a")

    def visit():
        (pod := cluster.pod("vm", {NAME: 1}, namespace="team-a", grace=1).started()).delete()
        eventually(lambda: not cluster.exists(pod))

    visit()
    assert "0.2.0 is starting" in cluster.read("/run/last.log")
    cluster.end(last)
    cluster.install({"resources": [declared]})
    (stranger := cluster.pod("stranger", {NAME: 1}, grace=1).waits()).delete()
    visit()
    assert not stranger.output
