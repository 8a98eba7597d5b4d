"""`prepare` changes nothing on a guess, and says what the host shows to be the cause."""

import os

import pytest

from deviceplugin.provision import errnos
from deviceplugin.sim.rig import until
from tests.support import GPUS, config, findings, flat, resource, start

CARD, OTHER = "0000:03:00.0", "0000:04:00.0"
NOTHING = "Nothing to do.\n"
SRIOV = {"sriov_totalvfs": 8, "sriov_drivers_autoprobe": 1}
DISK = {"nvme/nvme0/nvme0n1/dev": "259:0", "nvme/nvme0/nvme0n1/size": 1, "nvme/nvme0/serial": "S"}
BY_MODEL = resource(GPUS, {"id": "10de:2236"}, prepare=True)
pytestmark = pytest.mark.usefixtures("stepped")


def refused(rig, *options):
    result = rig.run("prepare", *options)
    assert result.returncode == 1, result.stdout
    return flat(result.stderr)


def declare_vfs(rig, count, **selector):
    vfs = resource("a.io/vf", selector or {"parent": CARD}, prepare={"vfs": {CARD: count}})
    rig.configure(config(vfs))


def declare_cards(rig, selector, count="max", **settings):
    create = {"cards": [{"id": "10de:2236"}], "perCard": count}
    rig.configure(config(resource("a.io/v", selector, prepare={"create": create}, **settings)))


def counts_written(stepped):
    return [int(text) for file, text in stepped.writes if file == "sriov_numvfs"]


def vgpu_card(host, stepped):
    host.add(CARD, group=3, driver="nvidia", attributes=SRIOV)
    stepped.set_vfs(CARD, 4, "nvidia")
    for vf in stepped.vfs(CARD):
        stepped.set_profile(vf, 0)


def profiles(host):
    return [int(f.read_text()) for f in sorted(host.root.glob("sys/bus/pci/devices/*/nvidia/cu*"))]


def test_a_drive_that_a_process_has_open_is_refused_and_stays_the_hosts(rig, host, holders):
    host.add(CARD, group=3, driver="nvme", pci_class="010802", attributes=DISK)
    host.write("dev/nvme0n1", "")
    qemu = holders.hold(host.root / "dev/nvme0n1")
    rig.configure(config(BY_MODEL))
    assert f"PID {qemu.pid}" in rig.run("bind", "--yes", "--force", CARD).stderr
    assert f"PID {qemu.pid}" in refused(rig)
    holders.release(qemu)
    assert "has been seen to use" in refused(rig) and host.driver(CARD) == "nvme"


@pytest.mark.parametrize("first", [[BY_MODEL], []], ids=["selected", "selected while it is down"])
def test_an_uplink_that_is_down_stays_the_hosts_until_a_person_binds_it(rig, host, first):
    host.add(CARD, group=3, driver="ice", pci_class="020000", attributes={"net/eth0/flags": "0x1"})
    rig.configure(config(*first))
    rig.run("prepare")
    host.set(CARD, "net/eth0/flags", "0x0")
    host.reboot()
    rig.configure(config(BY_MODEL))
    assert f"eth0 is up; if it can spare that for good, run `vfio-device-plugin bind {CARD}`" in (
        refused(rig)
    )
    assert rig.run("bind", "--yes", CARD).returncode == 0
    host.reboot()
    host.bind(CARD, "ice")
    assert (rig.run("prepare").returncode, host.driver(CARD)) == (0, "vfio-pci")


def test_a_drive_whose_driver_is_still_starting_is_not_taken(rig, host):
    starting = {"nvme/nvme0/state": "connecting"}
    host.add(CARD, group=3, driver="nvme", pci_class="010802", attributes=starting)
    rig.configure(config(BY_MODEL))
    assert "still starting" in refused(rig)


@pytest.mark.parametrize("stays_open", [True, False])
def test_half_a_configuration_is_not_acted_on(rig, host, stepped, watch, stays_open):
    host.add(CARD, group=3, driver="nouveau")
    host.add(OTHER, group=4, driver="nouveau")
    host.add("05:00.0", group=5)
    rig.configure(config(resource(GPUS, {"address": OTHER})))
    plugin = start(rig)
    watch()
    with open(rig.config_file, "w") as file:
        file.write(f"resources:\n- name: {GPUS}\n  prepare: true\n  selectors: [id: 10de:2236]\n")
        file.flush() if stays_open else file.close()
        if stays_open:
            os.utime(rig.config_file, (0, 0))  # however long ago that was
        assert rig.run("prepare", "--dry-run").returncode == 0  # as long as a change would take
        with open(rig.config_file, "a") as rest:
            rest.write(f'  exclude: [address: "{CARD}", address: "05:00.0"]\n')
    until(lambda: plugin.health == {OTHER: True})
    assert ("unbind", CARD) not in stepped.writes
    assert not any(device.ID == "0000:05:00.0" for each in plugin.lists for device in each.devices)


def test_a_profile_that_the_card_lacks_removes_nothing(rig, host, stepped):
    vgpu_card(host, stepped)
    declare_cards(rig, {"vgpuType": "NVIDIA L40S-24Q"})
    assert rig.run("prepare").returncode == 0 and profiles(host) == [1150, 1150, 0, 0]
    declare_cards(rig, {"vgpuType": "NVIDIA L40S-42Q"})
    assert "choose one of NVIDIA L40S-24Q, NVIDIA L40S-12Q" in refused(rig)
    assert profiles(host) == [1150, 1150, 0, 0]


def test_a_profile_that_another_tool_has_changed_is_not_given_back(rig, host, stepped):
    vgpu_card(host, stepped)
    declare_cards(rig, {"vgpuType": 1150}, 1)
    rig.run("prepare")
    stepped.set_profile(stepped.vfs(CARD)[0], 1151)
    rig.configure(config())
    assert (rig.run("prepare", "--restore").stdout, profiles(host)) == (NOTHING, [1151, 0, 0, 0])


def test_a_binding_that_another_tool_has_made_anew_is_not_given_back(rig, host):
    host.add(CARD, group=3, driver="nouveau")
    rig.configure(config(BY_MODEL))
    rig.run("prepare")
    host.bind(CARD, "vfio-pci")
    rig.configure(config())
    assert (rig.run("prepare", "--restore").stdout, host.driver(CARD)) == (NOTHING, "vfio-pci")


def test_a_guests_vf_of_a_drive_never_goes_to_the_host(rig, host, stepped):
    host.add(CARD, group=3, driver="nvme", pci_class="010802", attributes=SRIOV)
    declare_vfs(rig, 4, parent=CARD, vfIndex="0-2")
    rig.run("prepare")
    declare_vfs(rig, 3, parent=CARD, vfIndex="0-1")
    rig.run("prepare", "--restore")
    assert list(map(host.driver, stepped.vfs(CARD))) == ["vfio-pci", "vfio-pci", None]


@pytest.mark.parametrize("theirs", [2, 6])
def test_vfs_that_another_tool_has_made_stay(rig, host, stepped, theirs):
    host.add(CARD, group=3, driver="ice", attributes=SRIOV)
    declare_vfs(rig, 2)
    rig.run("prepare")
    stepped.set_vfs(CARD, 0)
    stepped.set_vfs(CARD, theirs)
    rig.configure(config())
    assert (rig.run("prepare", "--restore").stdout, len(stepped.vfs(CARD))) == (NOTHING, theirs)


def test_the_vf_count_changes_only_while_no_vf_is_in_use(rig, host, stepped, holders):
    host.add(CARD, group=3, driver="ice", attributes=SRIOV)
    stepped.set_vfs(CARD, 1, "vfio-pci")
    holder = holders.hold(host.node(host.group(stepped.vfs(CARD)[0])))
    declare_vfs(rig, 4)
    assert f"PID {holder.pid}" in refused(rig) and not stepped.writes
    holders.release(holder)
    assert rig.run("prepare").stdout.startswith(f"{CARD}: 1 VFs -> 4 VFs\n")
    declare_vfs(rig, 9)
    assert "at most 8 VFs" in refused(rig) and len(stepped.vfs(CARD)) == 4


def test_nothing_is_made_on_an_excluded_card(rig, host, stepped):
    for group, card in enumerate([CARD, OTHER]):
        host.add(card, group=group, driver="vendor")
        stepped.count_ports(card)
    declare_cards(rig, {"mdevType": "mtty-2"}, exclude=[{"address": OTHER}])
    assert rig.run("prepare").returncode == 0
    assert {f.resolve().parent.name for f in host.root.glob("sys/bus/mdev/devices/*")} == {CARD}


def test_a_pf_is_passed_over_whether_it_is_to_have_vfs_or_has_anothers(rig, host, stepped):
    host.add(CARD, group=3, driver="amdgpu", attributes=SRIOV)
    stepped.vf_answers[2] = "Cannot allocate memory"
    declare_vfs(rig, 2, id="10de:2236")
    assert "firmware" in refused(rig) and host.driver(CARD) == "amdgpu"
    stepped.set_vfs(CARD, 3)
    rig.configure(config(BY_MODEL))
    assert (rig.run("prepare").stderr, host.driver(CARD)) == ("", "amdgpu")


@pytest.mark.parametrize("made", [1, 6])
def test_a_count_that_the_driver_does_not_keep_to_is_tried_once(rig, host, stepped, made):
    host.add(CARD, group=3, driver="ice", attributes=SRIOV)
    stepped.vf_answers[2] = made
    declare_vfs(rig, 2)
    for _ in range(2):
        assert f"asked for 2 VFs, the driver of {CARD} makes {made}" in refused(rig)
    assert counts_written(stepped) == [2]


def test_a_count_that_is_refused_brings_the_earlier_vfs_back(rig, host, stepped):
    host.add(CARD, group=3, driver="ice", attributes=SRIOV)
    declare_vfs(rig, 2)
    rig.run("prepare")
    stepped.vf_answers[8] = "No space left on device"
    declare_vfs(rig, 8)
    for _ in range(2):
        assert "too few interrupt vectors" in (said := refused(rig)) and "root" not in said
    assert counts_written(stepped) == [2, 0, 8, 2]
    assert list(map(host.driver, stepped.vfs(CARD))) == ["vfio-pci"] * 2


def test_root_is_not_told_to_run_as_root():
    remedies = [errnos.why_write_failed("x", "Permission denied", as_root=r).remedy for r in (0, 1)]
    assert ["run as root" in remedy for remedy in remedies] == [True, False]


def test_a_nic_gets_vfio_pci_unless_its_variant_is_chosen(rig, host):
    alias = "alias vfio_pci:v000010DEd00002236sv*sd*bc*sc*i* mlx5_vfio_pci"
    host.write("lib/modules/6/modules.alias", alias)
    host.add(CARD, group=3, driver=None, pci_class="020000")
    rig.configure(config(BY_MODEL))
    assert (rig.run("prepare").returncode, host.driver(CARD)) == (0, "vfio-pci")
    rig.configure(config({**BY_MODEL, "prepare": {"driver": "mlx5_vfio_pci"}}))
    assert (rig.run("prepare").returncode, host.driver(CARD)) == (0, "mlx5_vfio_pci")
    assert rig.run("prepare").stdout == NOTHING
    assert rig.run("bind", "--yes", "--driver=nvme", CARD).returncode == 2
    assert rig.run("bind", "--yes", "--driver=vfio-pci", CARD).returncode == 0
    assert host.driver(CARD) == "vfio-pci"


@pytest.mark.parametrize(
    ("driver", "cause"),
    [("vfio-pci", "since it is on vfio-pci"), ("nvidia", "shows no SR-IOV"), (None, "no driver")],
)
def test_why_a_card_makes_no_vgpu(rig, host, driver, cause):
    host.add(CARD, group=3, driver=driver)
    declare_cards(rig, {"vgpuType": 1150})
    assert cause in refused(rig)


def test_a_type_under_the_wrong_key_is_pointed_out(rig, host, stepped):
    vgpu_card(host, stepped)
    declare_cards(rig, {"mdevType": "NVIDIA L40S-24Q"})
    assert "as `vgpuType`" in refused(rig)


def test_what_nvidias_script_says_is_passed_on(rig, host):
    host.add(CARD, group=3, driver="nvidia", attributes=SRIOV)
    script = host.root / "usr/lib/nvidia/sriov-manage"
    host.write(script, "#!/bin/sh\necho Cannot obtain unbindLock: busy; exit 1")
    script.chmod(0o755)
    declare_cards(rig, {"vgpuType": 1150})
    assert "failed (Cannot obtain unbindLock: busy)" in refused(rig)


@pytest.mark.parametrize("what", ["vfs", "mdevs", "vgpus", "a binding"])
def test_doctor_and_a_dry_run_know_what_a_reboot_took_also_from_a_snapshot(
    rig, host, stepped, what
):
    if what == "vgpus":
        vgpu_card(host, stepped)
        declare_cards(rig, {"vgpuType": "NVIDIA L40S-24Q"})
    else:
        host.add(CARD, group=3, driver="vendor", attributes=SRIOV)
        stepped.count_ports(CARD) if what == "mdevs" else None
        declare_vfs(rig, 2) if what == "vfs" else declare_cards(rig, {"mdevType": "mtty-1"})
        rig.configure(config(BY_MODEL)) if what == "a binding" else None
    rig.kubelet.start()
    (finding,) = findings(rig)
    assert finding.startswith("fault: the host differs") and finding.endswith("plugin prepare`")
    rig.run("snapshot", snapshot := str(rig.directory / "node.tar.gz"))
    here, there = (rig.run("prepare", "--dry-run", *o) for o in ([], [f"--host-root={snapshot}"]))
    assert here.stdout == there.stdout != NOTHING and not stepped.writes
    assert rig.run("prepare", f"--host-root={snapshot}").returncode == 2
