"""The habits of real NVMe drives: each is erased whole, or refused with its data untouched."""

import mmap

import pytest

from deviceplugin.look import facts
from deviceplugin.look.settings import Settings
from deviceplugin.provision.vfio.opening import OpenDevice
from deviceplugin.sim.rig import until
from tests.nvme import BUFFER, REGION, SECRET, plug
from tests.support import findings, flat, logged, machine_of, report, start, store_of
from tests.tenants import DRIVES, A, B, declare

NO_SANITIZE = {"methods": ["format 1", "write zeroes"]}
PLAIN = {"is_dual_port": False, "manages_namespaces": False, **NO_SANITIZE}


@pytest.fixture
def make(rig, host, drives):
    """Plugs in a drive with two namespaces and these habits."""

    def make(plugging=None, **habits):
        drive = drives("S1")
        drive.namespaces[2] = {5: SECRET}
        vars(drive).update(habits)
        plug(host, A, drive, group=1, port="00:01.0", **(plugging or {}))
        return drive

    declare(rig)
    return make


def erase(rig, *options):
    return rig.run("release", A, "--erase", "-y", *options)


@pytest.mark.parametrize(
    "habits",
    [
        pytest.param({}, id="dual-port, with every namespace on our port"),
        pytest.param({**PLAIN, "version": (1, 0)}, id="NVMe 1.0"),
        pytest.param({**PLAIN, "lists_namespaces": False}, id="refuses the list"),
        pytest.param({"not_ready": 2}, id="not ready at first"),
        pytest.param({"not_ready": 1, "retry_delay": 0.7}, id="asks for a delay"),
        pytest.param({**PLAIN, "extended": {2}}, id="extended block format"),
        pytest.param({"zoned": {2}}, id="zoned, with sanitize"),
        pytest.param({"start_seconds": 1.5}, id="slower to start than CAP says"),
    ],
)
def test_it_is_erased_whole(rig, make, habits):
    drive = make(**habits)
    result = erase(rig)
    assert result.returncode == 0, result.stderr
    assert not drive.has_secret and report(rig)[A]["healthy"]


@pytest.mark.parametrize(
    ("habits", "said"),
    [
        ({**PLAIN, "zoned": {2}}, "its namespace 2 is zoned"),
        ({**NO_SANITIZE, "zoned": {2}, "detached": {2}}, "its namespace 2 is zoned"),
        ({**NO_SANITIZE, "hidden": {2}}, "its namespace 2 stays out of sight"),
        ({**NO_SANITIZE, "appears_in_erase": {2}}, "its namespace 2 was out of sight"),
        ({"at_other_port": {2}}, "singlePort: true"),
        ({"at_other_port": {2}, "detached": {2}}, "singlePort: true"),
        ({"manages_namespaces": False}, "singlePort: true"),
    ],
)
def test_no_success_is_reported_while_data_is_left(rig, make, habits, said):
    drive = make(**habits)
    result = erase(rig)
    assert result.returncode == 1 and said in flat(result.stderr) and drive.has_secret
    assert said in report(rig)[A]["reason"]


@pytest.mark.parametrize(
    "habits",
    [
        {"at_other_port": {1, 2}},
        {"at_other_port": {2}, "detached": {2}, **NO_SANITIZE},
        {"manages_namespaces": False},
    ],
)
def test_a_person_can_say_that_the_other_port_leads_nowhere(rig, make, habits):
    drive = make(**habits)
    declare(rig, singlePort=True)
    assert erase(rig).returncode == 0 and not drive.has_secret


def test_nobody_can_say_so_of_a_drive_whose_other_port_is_on_this_node(rig, host, make, drives):
    drive = make(at_other_port={1})
    plug(host, B, drives("S1"), group=2, port="00:02.0", driver="nvme")
    declare(rig, singlePort=True)
    assert "another device of this node" in flat(erase(rig).stderr) and drive.has_secret


def test_a_drive_that_is_never_ready_is_given_up(rig, make):
    make(not_ready=100)
    assert "NVMe status 0x82" in flat(erase(rig).stderr)


def test_a_model_that_is_slow_to_disable_gets_its_rest(rig, make):
    drive = make({"model": "144d:a822"}, rest_seconds=2)
    declare(rig, {"id": "144d:a822"})
    assert erase(rig).returncode == 0 and not drive.violations


def test_a_memory_buffer_is_cleared_only_as_far_as_its_bar_goes(rig, make):
    drive = make(has_buffer=True, buffer_bytes=2 * REGION)
    last_block = slice(BUFFER + REGION - len(SECRET), BUFFER + REGION)
    next_bar = slice(BUFFER + REGION, BUFFER + REGION + len(SECRET))
    drive.memory[last_block] = drive.memory[next_bar] = SECRET
    assert erase(rig).returncode == 0
    assert not any(drive.memory[last_block]) and drive.memory[next_bar] == SECRET


@pytest.mark.parametrize("page", [4096, 16384, 65536])
def test_the_memory_for_dma_is_whole_pages_of_the_kernel(rig, host, make, monkeypatch, page):
    make()
    monkeypatch.setattr(mmap, "PAGESIZE", page)
    now = facts.look(Settings(machine := machine_of(host.root), store_of(rig), None, "node"))
    opened = OpenDevice(machine, now.state.inventory.devices[A], now)
    assert len(opened.memory) % page == opened.iova % page == 0


@pytest.mark.parametrize(
    ("declared", "ordered", "used"),
    [
        ("format", None, "format 2"),
        ("zeroes", None, "write zeroes"),
        ("zeroes", "sanitize", "crypto sanitize"),
        ("zeroes", "auto", "crypto sanitize"),
    ],
)
def test_the_order_and_then_the_resource_say_the_method(rig, make, declared, ordered, used):
    drive = make()
    declare(rig, eraseMethod=declared)
    assert erase(rig, *(["--method", ordered] if ordered else [])).returncode == 0
    assert set(drive.erases) == {used} and not drive.has_secret


def test_a_method_that_the_drive_lacks_is_refused_and_none_takes_its_place(rig, make):
    drive = make(**NO_SANITIZE)
    assert "does not have the method sanitize" in flat(erase(rig, "--method=sanitize").stderr)
    assert not drive.erases
    assert rig.run("release", A, "--keep-data", "--method=format", "-y").returncode == 2


def test_the_model_whose_sanitize_hangs_is_formatted(rig, make):
    drive = make(model="INTEL SSDPEKNW010T8")
    assert "Method: Format with setting 2" in flat(erase(rig).stdout)
    assert set(drive.erases) == {"format 2"}


@pytest.mark.parametrize("driver", ["vfio-pci", "nvme"])
def test_doctor_knows_before_the_first_tenant(rig, make, watch, driver):
    """On the host's driver a drive shows its serial, so nothing else would have opened it."""
    drive = make({"driver": driver}, at_other_port={1})
    declare(rig, reclaimPolicy="erase", prepare=True)
    watch()
    (finding,) = until(lambda: findings(rig, "erase"))
    assert finding.startswith(f"fault: {A} could not be erased") and "singlePort: true" in finding
    assert not drive.erases and drive.has_secret


def test_a_stored_remedy_names_the_drive_wherever_it_is_after_a_reboot(rig, host, make):
    drive = make(at_other_port={1})
    erase(rig)
    host.remove(A)
    host.reboot()
    plug(host, B, drive, group=1, port="00:01.0")
    rig.run("selftest", B)
    start(rig, DRIVES)
    logged(rig, f"in its resource; then run `vfio-device-plugin release {B} --erase`")
