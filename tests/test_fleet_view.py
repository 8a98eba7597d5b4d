"""What `kubectl vfio list` and `doctor` make of the reports, and as whom they ask."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from deviceplugin.sim.rig import until
from tests.fleet import GPU, KUBECTL_VFIO, NODES, PLUGIN_PODS, VFIONODES, address, install
from tests.support import GPUS, config, free_address, get, logged, resource, run_pod
from tests.tunnel import Tunnel

A, B = address(1), address(2)


def findings(fleet, check):
    found = json.loads(fleet.kubectl("doctor", "-o", "json").stdout)["findings"]
    return [(each["problem"], each["nodes"]) for each in found if each["check"] == check]


def test_a_node_that_may_not_write_its_report_is_not_ready_and_so_stale(fleet):
    rig, probes = fleet.node("one"), free_address()
    fleet.shows("one", free=2)
    logged(rig, "is registered with kubelet")
    rig.kill()
    fleet.serve(rig, f"--metrics-address={probes}")
    logged(rig, "is registered with kubelet", 2)
    assert get(probes, "/readyz")[0] == 200
    fleet.plane.kubectl("delete", "clusterrolebinding", "vfio-vfio-device-plugin")
    try:
        until(
            lambda: (
                rig.run("quarantine", A, f"--reason={os.urandom(4).hex()}")
                and "cannot write" in get(probes, "/readyz")[1]
            )
        )
    finally:
        install(fleet.plane)
    unready = {"name": "main", "ready": False, "state": {"running": {}}, "image": "none"}
    fleet.plane.merge(
        f"{PLUGIN_PODS}/plugin-one/status", {"status": {"containerStatuses": [unready]}}
    )
    fleet.register("two")
    assert [nodes for _, nodes in findings(fleet, "stale")] == [["one"], ["two"]]
    assert all(each["stale"] for each in fleet.devices()) and not fleet.devices("--state=free")
    until(lambda: get(probes, "/readyz")[0] == 200, 60, 0.2)


def test_a_severity_of_a_later_release_is_a_fault(fleet):
    rig = fleet.node("one")
    fleet.shows("one", free=2)
    rig.kill()
    finding = {"severity": "doom", "check": "new", "problem": "it smokes", "remedy": "run"}
    fleet.plane.merge(f"{VFIONODES}/one/status", {"status": {"findings": [finding]}})
    assert len(fleet.devices()) == 2 and "FAULT:   it smokes" in fleet.kubectl("doctor").stdout


def test_the_totals_agree_with_the_list_and_leave_a_cordoned_node_out(fleet):
    one, _ = fleet.node("one", 2, labels={"rack": "a"}), fleet.node("two")
    one.host.add(address(3), group=3, driver="nouveau")
    one.plugin(GPUS)
    run_pod(one, "vm", {GPUS: [A]})
    fleet.shows("one", devices=3, owned=1, withheld=1)
    fleet.shows("two", free=2)
    fleet.plane.merge(f"{NODES}/two", {"spec": {"unschedulable": True}})

    def totals(by, *keys):
        found = json.loads(fleet.kubectl("list", f"--by={by}", "-o", "json").stdout)["totals"]
        return {row[by]: [row[key] for key in keys] for row in found}

    assert totals("resource", "free", "owned", "unavailable") == {GPUS: [1, 1, 2]}
    assert totals("node", "free") == {"one": [1], "two": [0]}
    assert totals("namespace", "owned") == {"default": [1]}
    assert {each["node"] for each in fleet.devices("-l", "rack=a")} == {"one"}
    for typed in "pod/name-of-vm", "default/name-of-vm", "vm", "Name-Of-VM ":
        assert [each["id"] for each in fleet.devices(f"--pod={typed}")] == [A]
    assert "No reported device matches --pod x" in fleet.kubectl("list", "--pod=x").stderr
    assert "pci0000:01/00.0" in fleet.kubectl("list", "-o", "wide", "-n", "default").stdout


def test_a_fault_under_a_vm_is_shown_told_and_outlasts_a_quarantine(fleet):
    rig = fleet.node("one", 1)
    rig.plugin(GPUS)
    run_pod(rig, "vm", {GPUS: [A]})
    rig.kill()
    fleet.serve(rig, "--rescan-interval=0.2", f"--metrics-address={(probes := free_address())}")
    rig.host.set(A, "power_state", "error")
    until(
        lambda: "pod default/name-of-vm; " + A + " has fallen off" in fleet.kubectl("list").stdout
    )
    assert "fallen off the bus" in until(lambda: fleet.events().get(("name-of-vm", "DeviceFault")))
    fleet.kubectl("quarantine", "one", A, "--reason=rma")
    assert fleet.devices()[0]["cause"] == "fault"
    labels = f'address="{A}",cause="fault",pod_name="name-of-vm",pod_namespace="default"'
    assert f"vfio_dp_device_fault{{{labels}" in get(probes, "/metrics")[1]
    rig.configure(config())
    logged(rig, "is no longer served")
    scraped = get(probes, "/metrics")[1]
    assert f'vfio_dp_devices{{resource="{GPUS}",state="owned"}} 1' in scraped and labels in scraped


def test_doctor_names_a_node_that_lags_and_a_drive_that_no_node_has(fleet):
    source = fleet.plane.api(
        "GET", "/api/v1/namespaces/kube-system/configmaps/vfio-vfio-device-plugin"
    )
    one = fleet.node("one", 1, config_map=True)
    one.configure(source["data"]["config.yaml"])
    fleet.node("two", 1, [GPU, resource("a.io/db", {"serial": "S9"})], config_map=True)
    fleet.shows("two", free=1)
    until(lambda: [nodes for _, nodes in findings(fleet, "config")] == [["two"]])
    assert "no node has the device of a.io/db" in findings(fleet, "no-match")[0][0]


def test_no_name_on_the_host_ends_serve(fleet):
    rig = fleet.node("one", 0, [resource(GPUS, {"vendor": "8086"}, prepare=True)])
    odd = os.fsdecode(b"net/eth\xff/operstate")
    for number, state in (1, "up"), (2, "down"):
        pf = rig.host.add(
            address(number),
            "8086:1572",
            group=number,
            driver="i40e",
            pci_class="020000",
            attributes={odd: state},
        )
        rig.host.add_vf(pf, 0, f"0{number}:00.1", group=10 + number)
    assert "eth\ufffd is down" in str(fleet.shows("one", free=2)["findings"])


class TestAsKubectl:
    @pytest.fixture
    def kubeconfig(self, fleet):
        fleet.node("one", 1)
        fleet.shows("one", free=1)
        fleet.grant("ada", "operator")
        return json.loads(Path(fleet.plane.kubeconfig).read_text())

    def caller(self, fleet, tmp_path, kubeconfig, *before):
        """Whom the server takes us for, which has to be whom it takes kubectl for."""
        (file := tmp_path / "config").write_text(json.dumps(kubeconfig))
        environment = {**os.environ, "KUBECONFIG": os.pathsep.join(map(str, (*before, file)))}

        def run(*command):
            return subprocess.check_output(command, env=environment, text=True)

        run(*KUBECTL_VFIO, "quarantine", "one", A, "--reason=who")
        ours = fleet.devices()[0]["holds"][0]["by"]
        assert ours == run("kubectl", "auth", "whoami", "-ojsonpath={.status.userInfo.username}")
        return ours

    def test_as(self, fleet, tmp_path, kubeconfig):
        kubeconfig["users"][0]["user"]["as"] = "ada"
        assert self.caller(fleet, tmp_path, kubeconfig) == "ada"

    def test_an_empty_file_and_a_server_name(self, fleet, tmp_path, kubeconfig):
        cluster = kubeconfig["clusters"][0]["cluster"]
        cluster |= {"tls-server-name": "127.0.0.1"}
        cluster["server"] = cluster["server"].replace("127.0.0.1", "localhost")
        (empty := tmp_path / "empty").touch()
        assert self.caller(fleet, tmp_path, kubeconfig, empty) == "admin"

    def test_an_exec_plugin_that_gives_a_certificate(self, fleet, tmp_path, kubeconfig):
        certificate, key = fleet.plane.certificate_for("ada")
        version = "client.authentication.k8s.io/v1"
        status = {"clientCertificateData": certificate, "clientKeyData": key}
        (file := tmp_path / "answer").write_text(
            json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})
        )
        plugin = {
            "apiVersion": version,
            "command": "cat",
            "args": [str(file)],
            "interactiveMode": "Never",
        }
        kubeconfig["users"][0]["user"] = {"exec": plugin}
        assert self.caller(fleet, tmp_path, kubeconfig) == "ada"

    def test_a_proxy(self, fleet, tmp_path, kubeconfig):
        with Tunnel(fleet.plane.address) as proxy:
            cluster = kubeconfig["clusters"][0]["cluster"]
            cluster |= {"proxy-url": proxy.url, "server": f"https://{free_address()}"}
            assert self.caller(fleet, tmp_path, kubeconfig) == "admin"
