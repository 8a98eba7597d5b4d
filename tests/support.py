"""What many tests share."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import pytest
import yaml

from deviceplugin.core.selection.resources import Config
from deviceplugin.host.devices import inventory
from deviceplugin.host.machine import SimulatedMachine
from deviceplugin.sim.rig import COMMAND, until
from deviceplugin.store.directory import Store

TOP = Path(__file__).parent.parent
CHART = TOP / "deploy/helm/vfio-device-plugin"
GPUS = "vfio.local/10de_2236"
CLUSTER_SCOPED = (
    "ClusterRole",
    "CustomResource",
    "DeviceClass",
    "Mutating",
    "Node",
    "ResourceSlice",
    "Validating",
    "VFIONode",
)
background = ThreadPoolExecutor(16).submit


def config(*resources):
    return json.dumps({"resources": resources})


def resource(name, *selectors, **settings):
    return {"name": name, "selectors": list(selectors), **settings}


def report(rig, command="list", *options):
    """The JSON of `list` or `status`, by device."""
    result = rig.run(command, "-o", "json", *options)
    assert result.returncode == 0, result.stderr
    return {device["id"]: device for device in json.loads(result.stdout)["devices"]}


def run(rig, command, *arguments, check=True):
    """As `rig.run`, for another release's command. Returns its output."""
    return subprocess.run(
        [*command, *arguments], env=rig.environment, stdout=subprocess.PIPE, check=check
    ).stdout


def flat(text):
    return " ".join(text.split())


def start(rig, name=GPUS, *options):
    rig.kubelet.start()
    rig.serve(*options)
    return rig.plugin(name)


def health_becomes(rig, name, expected):
    try:
        until(lambda: rig.kubelet.health(name) == expected)
    except TimeoutError:
        pytest.fail(f"{name} is {rig.kubelet.health(name)}, not {expected}")


def logged(rig, text, times=1, seconds=20):
    until(lambda: rig.log.count(text) >= times, seconds)


@contextmanager
def watching(rig, *options):
    """Runs `prepare --watch`, which logs beside `serve`."""
    greeting = "keeping the host as"
    earlier = rig.log.count(greeting)
    with open(rig.directory / "serve.log", "ab") as log:
        command = [*COMMAND, "prepare", "--watch", *options]
        process = subprocess.Popen(command, env=rig.environment, stderr=log)
    try:
        logged(rig, greeting, earlier + 1)
        yield process
    finally:
        process.kill()
        process.wait()


def refusal(call, *arguments, **keywords):
    """The text with which a call from kubelet fails."""
    with pytest.raises(grpc.RpcError) as failure:
        call(*arguments, **keywords)
    assert failure.value.code() is not grpc.StatusCode.DEADLINE_EXCEEDED
    return failure.value.details()


def nodes(grant):
    return [device.host_path for device in grant.devices]


def cdi_specs(host):
    """As the runtime reads them: one may go as we look."""
    specs = []
    for file in host.root.glob("var/run/cdi/*.json"):
        with suppress(FileNotFoundError):
            specs.append(json.loads(file.read_text()))
    return specs


def admit(rig, uid, wanted, *pids):
    """Kubelet admits a pod and makes its sandbox."""
    rig.kubelet.admit(uid, f"name-of-{uid}", wanted)
    rig.host.start_pod(uid, *pids)


def run_pod(rig, uid, wanted):
    admit(rig, uid, wanted)
    for name, device_ids in wanted.items():
        rig.plugin(name).pre_start(device_ids)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def get(address, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://{address}{path}") as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def helm(values, *options, chart=CHART):
    assert shutil.which("helm"), "run the tests through scripts/test, which fetches helm"
    command = ["helm", "template", "vfio", chart, "--namespace", "kube-system", "-f", "-", *options]
    text = values if isinstance(values, str) else json.dumps(values)
    return subprocess.run(command, input=text, capture_output=True, text=True)


def render(values):
    result = helm(values)
    assert result.returncode == 0, result.stderr
    return [document for document in yaml.safe_load_all(result.stdout) if document]


def path_of(manifest):
    kind, version, metadata = manifest["kind"], manifest["apiVersion"], manifest["metadata"]
    plural = re.sub("y$", "ie", kind.lower()) + ("es" if kind.endswith("s") else "s")
    scope = (
        ""
        if kind.startswith(CLUSTER_SCOPED)
        else f"/namespaces/{metadata.get('namespace', 'default')}"
    )
    return f"/{'apis' if '/' in version else 'api'}/{version}{scope}/{plural}/{metadata['name']}"


class Holders:
    """Real processes that keep a file open until they are released."""

    def __init__(self):
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            self.release(process)

    def hold(self, path, then="input()"):
        code = f"import os, sys; held = os.open(sys.argv[1], os.O_RDWR); print(flush=True)\n{then}"
        process = subprocess.Popen(
            [sys.executable, "-Sc", code, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._processes.append(process)
        assert process.stdout.readline() == b"\n"
        return process

    def hold_in_pod(self, host, pod, path):
        """The process joins the pod before it opens the file, so no scan finds it outside."""
        opens = f"input(); os.open({str(path)!r}, os.O_RDWR); print(flush=True); input()"
        process = self.hold(os.devnull, then=opens)
        host.start_pod(pod, process.pid)
        process.stdin.write(b"\n")
        process.stdin.flush()
        assert process.stdout.readline() == b"\n"
        return process

    def release(self, process):
        process.kill()
        process.stdin.close()
        process.stdout.close()
        process.wait()


def machine_of(root):
    return SimulatedMachine(str(root), str(root))


def read_host(machine):
    return inventory.read(machine, Config(), {}, {})


def store_of(rig):
    return Store(str(rig.state_dir), machine_of(rig.host.root))


def findings(rig, check=None, *options):
    """Those of `doctor`, each as one text."""
    found = json.loads(rig.run("doctor", "-o", "json", *options).stdout)["findings"]
    return [
        f"{each['severity']}: {each['problem']}; {each['remedy']}"
        for each in found
        if check in (None, each["check"])
    ]
