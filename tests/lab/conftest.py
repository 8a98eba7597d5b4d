import subprocess
import sys
import warnings

import pytest

from tests.lab.cluster import Cluster
from tests.lab.guest import Guest, GuestFailure, eventually
from tests.support import TOP, resource

EDU, SPARE, GPU, AUDIO = "0000:41:00.0", "0000:81:00.0", "0000:43:00.0", "0000:43:00.1"
NIC, DISK, PF = "0000:42:00.0", "0000:82:00.0", "0000:85:00.0"
DRIVE, IGB, PEER, XHCI = "0000:86:00.0", "0000:02:00.0", "0000:03:00.0", "0000:04:00.0"
ONE = {"example.com/edu": 1}
VALUES = {
    "resources": [
        resource("example.com/edu", {"address": EDU}),
        resource("example.com/late", {"id": "1234:11e8"}),
        resource("example.com/gpu", {"id": "1234:1111"}, unit="function"),
        resource("example.com/audio", {"id": "8086:293e"}, unit="function"),
        resource("example.com/vf", {"parent": PF, "vfIndex": "0-1"}, reclaimPolicy="reuse"),
        resource("example.com/nic", {"address": NIC}, cdi=True),
    ]
}


class Guests:
    """One guest at a time, kept for as long as the tests ask for the same kind."""

    def __init__(self, usual):
        self._usual = usual
        self._kind = self._guest = None

    def get(self, kind, *options):
        options = (*self._usual, *options)
        if (kind, options) != self._kind or not self._guest.alive:
            self.close()
            kernel = ["--kernel=full"] if "--kernel=full" in options else []
            subprocess.run([sys.executable, "-m", "lab", "setup", *kernel], cwd=TOP, check=True)
            try:
                self._guest = kind(*options)
            except GuestFailure as failure:  # an emulated kernel can lock up while a cluster starts
                warnings.warn(f"{failure}; starting another", stacklevel=1)
                self._guest = kind(*options)
            self._kind = kind, options
        return self._guest

    def close(self):
        if self._guest:
            self._guest.close()
        self._kind = self._guest = None


@pytest.fixture(scope="session")
def guests(pytestconfig):
    guests = Guests(["--kernel=newest", "--containerd=2"] * pytestconfig.option.newest)
    yield guests
    guests.close()


@pytest.fixture
def guest(guests):
    guest = guests.get(Guest)
    yield guest
    guest.reset()


@pytest.fixture
def bare_cluster(guests):
    cluster = guests.get(Cluster)
    yield cluster
    print(cluster.log[-6000:], cluster.sh("tail /run/shared/*.out || true"))
    cluster.tidy()
    if "--watch" in str(cluster.plugin):  # it would undo the reset, or write back what that removes
        cluster.stop_plugin()
    cluster.reset()
    assert "Traceback" not in cluster.log


@pytest.fixture
def cluster(bare_cluster):
    bare_cluster.sh(f"lab-bind vfio-pci {EDU} {GPU} {AUDIO}")
    bare_cluster.install(VALUES)
    # The Node's count can still be the last test's, while the plugin has yet to see this bind.
    eventually(lambda: not _is_withheld(bare_cluster, EDU))
    bare_cluster.allocatable("example.com/edu", 1)
    return bare_cluster


def _is_withheld(cluster, address):
    series = (line for line in cluster.metrics().splitlines() if f'address="{address}"' in line)
    return any('state="withheld"' in line for line in series)
