import functools
import os
import random
import signal
import subprocess
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from deviceplugin.sim.rig import COMMAND
from tests.apiserver import ApiServer
from tests.controlplane import ControlPlane
from tests.demand import DemandCluster
from tests.fabric.server import GpuServer
from tests.fleet import Fleet, install
from tests.injection.world import SickRig
from tests.kernel import SteppedKernel
from tests.lab.releases import LAST_COMMIT
from tests.nvme import Drive
from tests.sim.rig import Rig
from tests.support import TOP, Holders, watching

pytest_plugins = ["tests.resume"]
collect_ignore = ["lab/inside"]


def pytest_addoption(parser):
    parser.addoption("--lab", action="store_true", help="run the tests in a QEMU guest")
    parser.addoption("--newest", action="store_true", help="on the newest kernel and containerd")
    parser.addoption("--slow", action="store_true", help="also run the long tests")
    parser.addoption("--shuffle", type=int, metavar="SEED", help="run them in a random order")


def pytest_configure(config):
    os.environ["COLUMNS"] = "80"
    # A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        max_examples=2000 if config.option.slow else 100,
    )
    settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    return True if collection_path.name == "lab" and not config.option.lab else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "control_plane" in item.fixturenames:  # so that only one process starts it
            item.add_marker(pytest.mark.xdist_group("control-plane"))
    if config.option.shuffle is not None:
        random.Random(config.option.shuffle).shuffle(items)
    # A change of guest takes minutes, so the tests that share one run together.
    items.sort(
        key=lambda item: [name in item.fixturenames for name in ("bare_cluster", "guest")],
        reverse=True,
    )
    if not config.option.slow:
        config.hook.pytest_deselected(items=[item for item in items if "slow" in item.keywords])
        items[:] = [item for item in items if "slow" not in item.keywords]


def _with_checked_log(rig):
    """Yields the rig to a test. Afterwards it prints the log, and fails if that has a traceback."""
    with rig:
        yield rig
        print(rig.log)
        assert "Traceback" not in rig.log


@pytest.fixture
def rig():
    yield from _with_checked_log(Rig())


@pytest.fixture
def sick_rig():
    """A rig whose files, kubelet and kernel can be made to fail or hang."""
    yield from _with_checked_log(SickRig())


@pytest.fixture
def host(rig):
    return rig.host


@pytest.fixture
def two_gpus(host):
    host.add("0000:01:00.0", group=1)
    host.add("0000:02:00.0", group=2)


@pytest.fixture
def stepped(rig, monkeypatch):
    """A kernel for `prepare`, on a host that has no mounts or routes."""
    for table in "1/mountinfo", "1/net/route", "swaps":
        rig.host.write(f"proc/{table}", "")
    kernel = SteppedKernel(rig, {})
    monkeypatch.setenv("PATH", f"{kernel.path}:{os.environ['PATH']}")
    yield kernel
    kernel.stop()


@pytest.fixture
def holders():
    with Holders() as holders:
        yield holders


@pytest.fixture
def api(rig):
    server = ApiServer(rig.directory)
    yield server
    server.close()


@pytest.fixture(scope="session")
def control_plane():
    plane = ControlPlane(
        "--feature-gates=MutatingAdmissionPolicy=true",
        "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
    )
    yield plane
    plane.close()


@pytest.fixture(scope="session")
def _chart(control_plane):
    install(control_plane)


@pytest.fixture
def fleet(control_plane, _chart):
    with Fleet(control_plane) as fleet:
        yield fleet
        print(logs := "\n".join(rig.log for rig in fleet.rigs))
        assert "Traceback" not in logs


@pytest.fixture
def scheduler(control_plane):
    process = control_plane.scheduler()
    yield
    process.kill()
    process.wait()


@pytest.fixture
def demand(fleet):
    """A cluster with cards on demand. Its pods are scheduled only beside the fixture above."""
    with DemandCluster(fleet) as cluster:
        yield cluster
        print(log := cluster.log_file.read_text())
        assert "Traceback" not in log
        assert not [crash for node in cluster.nodes for crash in node.kernel.crashes]


@pytest.fixture
def watch(rig, stepped):
    """Starts it. It logs beside `serve`."""
    with ExitStack() as started:
        yield lambda *options: started.enter_context(watching(rig, *options))


@pytest.fixture
def drives(rig):
    """Makes simulated NVMe controllers."""
    made = []

    def make(*arguments):
        made.append(Drive(*arguments))
        return made[-1]

    yield make
    for drive in made:
        drive.close()


@pytest.fixture
def server(rig):
    """Gives the rig's host a board of eight GPUs, and a running Fabric Manager."""
    with GpuServer(rig) as server:
        yield server


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """Gives the command that runs the release with some commit, from the repository's history."""

    @functools.cache
    def unpacked(commit):
        directory = tmp_path_factory.mktemp(commit)
        unpack = f"git -C {TOP} archive {commit} deviceplugin | tar -x"
        subprocess.run(["bash", "-ec", unpack], cwd=directory, check=True)
        return "env", "-C", str(directory), *COMMAND

    return unpacked


@pytest.fixture
def last(release):
    return release(LAST_COMMIT)
