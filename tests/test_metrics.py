import json
import re
import socket
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from deviceplugin.sim.rig import until
from tests.injection.site.steps import ANY, HANG, Step
from tests.support import (
    CHART,
    GPUS,
    admit,
    config,
    free_address,
    get,
    health_becomes,
    logged,
    refusal,
    resource,
    run_pod,
    start,
)

A, B = "0000:01:00.0", "0000:02:00.0"


@pytest.fixture
def address(host):
    host.add(A, group=1, attributes={"aer_dev_correctable": "RxErr 7\nTOTAL_ERR_COR 7"})
    return free_address()


def test_the_metrics_tell_what_happened(rig, host, address):
    host.write("usr/share/misc/pci.ids", '10de  N\n\t2236  A "quoted\\" name')
    host.add(B, group=2)
    rig.configure(config(resource(GPUS, {"vendor": "10de"})))
    plugin = start(rig, GPUS, f"--metrics-address={address}")
    run_pod(rig, "old", {GPUS: [A]})
    rig.kubelet.delete("old")
    admit(rig, "new", {GPUS: [A]})
    refusal(plugin.pre_start, [A], 2)
    host.remove(B)
    rig.configure("resources: 3")
    health_becomes(rig, GPUS, {A: True, B: False})
    logged(rig, "keeping the last good")
    samples = [
        s
        for family in text_string_to_metric_families(get(address, "/metrics")[1])
        for s in family.samples
    ]

    def value(name, **labels):
        (found,) = [
            s for s in samples if s.name == f"vfio_dp_{name}" and labels.items() <= s.labels.items()
        ]
        return found.value

    assert [value("devices", state=state) for state in ("free", "owned", "held", "withheld")] == [
        0,
        1,
        0,
        1,
    ]
    assert (
        value("unhealthy_devices", cause="gone"),
        value("unhealthy_devices", cause="blocked"),
    ) == (1, 0)
    assert value(
        "device_info",
        address=A,
        pod_name="name-of-old",
        pod_namespace="default",
        model='A "quoted\\" name',
    )
    assert (
        value("rpc_calls_total", method="Allocate"),
        value("rpc_errors_total", method="PreStartContainer"),
    ) == (2, 1)
    assert value("rpc_duration_seconds_count", method="PreStartContainer") == 2
    assert (
        value("handoff_refusals_total")
        == value("handoff_wait_seconds_count")
        == value("registrations_total")
        == 1
    )
    assert (
        value("config_accepted"),
        value("state_usable"),
        value("pcie_correctable_errors_total", address=A),
    ) == (0, 1, 7)


def test_it_is_ready_only_while_registered(rig, address):
    rig.serve(f"--metrics-address={address}")
    logged(rig, "is waiting for kubelet")
    assert get(address, "/readyz") == (503, f"not registered with kubelet: {GPUS}\n")
    assert get(address, "/healthz")[0] == 200
    rig.kubelet.start()
    until(lambda: get(address, "/readyz")[0] == 200)
    rig.kubelet.stop()
    until(lambda: get(address, "/readyz")[0] == 503)


def test_a_node_with_no_iommu_is_ready_and_idle(rig, host, address):
    host.remove(A)
    rig.serve(f"--metrics-address={address}")
    logged(rig, "idle: the IOMMU is off")
    assert get(address, "/readyz") == (200, "ok\n")


def test_liveness_fails_when_the_scans_have_stopped(sick_rig, address):
    rig = sick_rig
    rig.host.add(A, group=1)
    start(rig, GPUS, f"--metrics-address={address}", "--rescan-interval=0.1")
    rig.injector.arm(Step(ANY, ANY, "list", "sys/bus/pci/devices"), HANG)
    until(lambda: get(address, "/healthz")[0] == 503, 60)
    rig.process.terminate()
    assert rig.process.wait(20) == 0


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_with_no_host_the_probes_answer_on_both_families(rig, address):
    port = address.rpartition(":")[2]
    start(rig, GPUS, f"--metrics-address=:{port}")
    assert [get(f"{ip}:{port}", "/healthz")[0] for ip in ("127.0.0.1", "[::1]")] == [200, 200]


def test_the_dashboard_asks_valid_questions_of_metrics_that_exist(rig, address, tmp_path):
    rig.configure(config(resource(GPUS, {"vendor": "10de"})))
    start(rig, GPUS, f"--metrics-address={address}")
    families = re.findall(r"# TYPE (\w+)", get(address, "/metrics")[1])
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    asked = re.findall(r"vfio_dp_\w+", " ".join(queries).replace("_bucket", ""))
    assert asked and set(asked) <= set(families)
    rules = [{"record": "q", "expr": q.replace("$__rate_interval", "5m")} for q in queries]
    (file := tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "g", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", file], check=True)
