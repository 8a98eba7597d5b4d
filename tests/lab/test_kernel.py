"""The commands against a real kernel and real vfio-pci, with no cluster."""

import json
import re

import pytest

from tests.lab.conftest import AUDIO, DISK, EDU, GPU, NIC, PF, SPARE
from tests.lab.guest import INSIDE, PYTHON, Guest, eventually
from tests.support import TOP, config, flat, resource

slow = pytest.mark.slow
MDEV = "83b8f4f2-509f-382f-3c1e-e6bfe0fa1001"


def serve_and_open(guest, *arguments):
    output = guest.sh(
        f"{PYTHON} {INSIDE}/standin.py {' '.join(arguments)} || {{ cat /run/serve.log; false; }}"
    )
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def test_list_agrees_with_lspci_and_with_the_kernels_own_verdict(guest):
    guest.sh(f"modprobe snd_hda_intel; lab-bind vfio-pci {EDU} {GPU} 0000:84:02.0")
    eventually(lambda: guest.driver(AUDIO) == "snd_hda_intel")
    devices = {i: d for i, d in guest.report("list --all").items() if not d["usbId"]}
    records = [
        dict(re.findall(r"(\w+):\t(.*)", r))
        for r in guest.sh("lspci -Dnkvmm").strip().split("\n\n")
    ]
    assert {
        r["Slot"]: (
            f"{r['Vendor']}:{r['Device']}",
            r["Class"],
            r.get("Driver"),
            r["IOMMUGroup"],
            r.get("NUMANode", "None"),
        )
        for r in records
    } == {
        i: (d["pciId"], d["class"][:4], d["driver"], str(d["iommuGroup"]), str(d["numaNode"]))
        for i, d in devices.items()
    }

    def verdicts(devices):
        offered = [device for device in devices.values() if device["resource"]]
        for device in offered:
            viable = (
                guest.run(f"python3 {INSIDE}/holder.py viable /dev/vfio/{device['iommuGroup']}")[0]
                == 0
            )
            assert device["healthy"] == viable, device
        return [device["healthy"] for device in offered]

    assert verdicts(devices) == [True, False, False]
    guest.sh(f"lab-bind none {AUDIO} 0000:83:00.0")
    assert verdicts(guest.report()) == [True, True, True]


@pytest.mark.parametrize("how", ["device", "mapping", "thread"])
def test_holders_that_a_plain_scan_misses(guest, how):
    guest.sh(f"lab-bind vfio-pci {EDU}")
    pid = guest.hold(how, EDU)
    device = guest.report("status")[EDU]
    guest.end(pid)
    assert (device["state"], [process["pid"] for process in device["processes"]]) == ("held", [pid])


def test_a_stale_enable_blocks_nothing_and_a_reused_minor_counts_for_its_new_group(guest):
    guest.sh(f"lab-bind none {EDU} {SPARE}; echo 1 > /sys/bus/pci/devices/{SPARE}/enable")
    name = guest.group(EDU)
    guest.sh(f"lab-bind vfio-pci {EDU}; cp -a /dev/vfio/{name} /root")  # as a container's node
    guest.sh(f"lab-bind none {EDU}; lab-bind vfio-pci {SPARE} {EDU}")
    assert guest.report("status")[SPARE]["state"] == "free"
    pids = [guest.hold("node", f"/root/{name}"), guest.hold("node", f"/dev/vfio/{name}")]
    guest.sh(f"lab-bind vfio-pci {EDU}")  # which leaves the second with a dead descriptor
    devices = guest.report("status")
    for pid in pids:
        guest.end(pid)
    assert (devices[SPARE]["state"], devices[EDU]["state"]) == ("held", "free")


def test_nothing_hangs_while_an_unbind_waits_for_a_holder(guest):
    guest.sh(f"lab-bind vfio-pci {EDU}")
    pid = guest.hold("all", EDU)
    status, output = guest.run(f"vfio-device-plugin unbind --yes {EDU}")
    assert status == 1 and f"PID {pid}" in flat(output)
    guest.spawn(f"lab-bind none {EDU}", "/dev/null")
    eventually(lambda: not guest.driver(EDU))
    assert guest.report("list --all")[EDU]["healthy"] is False
    guest.end(pid)


def test_a_read_that_no_signal_ends_costs_only_its_card(guest):
    """While an unbind waits, so does a read of `driver_override`. Here it is SPARE's `config`."""
    devices = "/sys/bus/pci/devices"
    guest.sh(f"lab-bind vfio-pci {EDU} {SPARE} {GPU} {AUDIO}")
    holder = guest.hold("all", EDU)
    guest.spawn(f"lab-bind none {EDU}", "/dev/null")
    eventually(lambda: not guest.driver(EDU))
    guest.sh(f"echo on > {devices}/{SPARE}/power/control")  # only a card that is awake is asked
    guest.sh(f"mount --bind {devices}/{EDU}/driver_override {devices}/{SPARE}/config")
    try:
        found = guest.report("status")
        assert (found[SPARE]["cause"], found[GPU]["cause"]) == ("unresponsive", None)
        for run in "first", "second":
            log = f"/run/{run}.log"
            serve = guest.spawn("vfio-device-plugin serve --state-dir=/root/state", log)
            eventually(lambda log=log: f"{SPARE} does not answer" in guest.read(log))
            assert "D" in guest.sh(f"ps -o stat= --ppid {serve}")
            if run == "first":
                guest.sh(f"kill {serve}; while [ -e /proc/{serve} ]; do sleep 0.1; done", 30)
        guest.sh(f"umount --lazy {devices}/{SPARE}/config")
        guest.end(holder)
        eventually(lambda: f"{SPARE} is Healthy" in guest.read(log))
    finally:
        guest.run(f"umount --lazy {devices}/{SPARE}/config")
        guest.sh(f"echo auto > {devices}/{SPARE}/power/control")


def test_bind_refuses_what_the_host_uses_and_unbind_gives_it_back(guest):
    disk = f"/dev/$(ls /sys/bus/pci/devices/{DISK}/nvme)n1"
    guest.sh(f"mount {disk} /mnt; ip link set eth0 up")
    status, output = guest.run(f"vfio-device-plugin bind --yes {DISK} {NIC}")
    assert status == 1 and "is mounted at /mnt" in output and "eth0 is up" in output
    assert (guest.driver(DISK), guest.driver(NIC)) == ("nvme", "e1000e")

    guest.sh(f"umount /mnt; ip link set eth0 down; vfio-device-plugin bind --yes {DISK} {NIC}")
    guest.write("serial.yaml", config(resource("example.com/disk", {"serial": "plain"})))
    devices = guest.report("list --config serial.yaml")
    assert (devices[DISK]["resource"], devices[NIC]["driver"]) == ("example.com/disk", "vfio-pci")
    guest.sh(f"vfio-device-plugin unbind --yes {DISK} {NIC}")
    assert (guest.driver(DISK), guest.driver(NIC)) == ("nvme", "e1000e")


def test_prepare_makes_vfs_once(guest):
    guest.write(
        "vfs.yaml", config(resource("example.com/vf", {"parent": PF}, prepare={"vfs": {PF: 2}}))
    )
    guest.sh("vfio-device-plugin prepare --config vfs.yaml")
    assert [guest.driver(f"0000:85:00.{n}") for n in range(4)] == [
        "nvme",
        "vfio-pci",
        "vfio-pci",
        "",
    ]
    events = guest.read("/sys/kernel/uevent_seqnum")
    assert guest.sh("vfio-device-plugin prepare --config vfs.yaml") == "Nothing to do.\n"
    assert guest.read("/sys/kernel/uevent_seqnum") == events


@slow
@pytest.mark.parametrize(
    ("confined", "named"),
    [
        ("setpriv --bounding-set -sys_ptrace", "SYS_PTRACE in `capabilities.add`"),
        ("unshare -m sh -c 'umount /sys/fs/cgroup; $0 $1'", "mount the node's /sys/fs/cgroup"),
    ],
)
def test_serve_stops_where_the_guard_would_be_blind(guest, confined, named):
    status, output = guest.run(f"{confined} vfio-device-plugin serve")
    assert status == 1 and named in output


@slow
def test_a_snapshot_of_a_real_sysfs_reads_the_same(guest):
    guest.sh("vfio-device-plugin snapshot --identifiers host.tar.gz")
    for command in "list --all -o json", "doctor":
        live = guest.run(f"vfio-device-plugin {command}")
        assert guest.run(f"vfio-device-plugin {command} --host-root host.tar.gz") == live
    serial = guest.report("list --all")[NIC]["serial"]
    assert serial in guest.sh("tar -xOf host.tar.gz")
    assert serial not in guest.sh("vfio-device-plugin snapshot - | tar -xOz")


@slow
def test_serve_recovers_from_an_overflowing_uevent_socket_and_from_exhausted_inotify(guest):
    guest.sh(f"lab-bind none {EDU} {GPU}; sysctl -w fs.inotify.max_user_watches=0")
    # With NET_ADMIN, which the chart drops too, libudev would give itself a 128 MiB buffer.
    serve = "setpriv --bounding-set -net_admin vfio-device-plugin serve --rescan-interval 3600"
    pid = guest.spawn(serve, "/run/flood.log")

    def logs(text):
        eventually(lambda: text in guest.read("/run/flood.log"))

    logs("fs.inotify.max_user_watches")
    guest.sh(f"lab-bind vfio-pci {GPU}")
    logs("vfio.local/1234_1111 has 1 devices")
    guest.sh("sysctl -w fs.inotify.max_user_watches=8192")
    logs("inotify works again")

    eventually(lambda: "libudev" in guest.read(f"/proc/{pid}/maps"))
    flood = f"for i in {{1..3000}}; do echo change > /sys/bus/pci/devices/{EDU}/uevent; done"
    guest.sh(f"kill -STOP {pid}; {flood}; kill -CONT {pid}")
    logs("kernel uevents were lost")
    logs("kernel uevents arrive again")
    guest.sh(f"modprobe snd_hda_intel; lab-bind snd_hda_intel {AUDIO}")  # seen by uevent alone
    logs("is on driver snd_hda_intel")
    guest.end(pid)


@slow
def test_serve_outlasts_a_usb_driver_that_comes_and_goes(guest):
    guest.sh("lab-qemu plug usb-storage 3 STICK")
    eventually(lambda: guest.read("/sys/block/sda/size"))
    guest.write("/run/usb.yaml", config(resource("a.io/stick", {"usbPort": "1-3"})))
    serve = "vfio-device-plugin serve --config /run/usb.yaml --rescan-interval 0.1"
    pid = guest.spawn(serve, "/run/usb.log")
    eventually(lambda: "a.io/stick has 1 devices" in guest.read("/run/usb.log"))
    for _ in range(30):
        eventually(lambda: guest.read("/sys/block/sda/size"))
        guest.write("/sys/bus/usb/drivers/usb-storage/unbind", "1-3:1.0")
        guest.write("/sys/bus/usb/drivers_probe", "1-3:1.0")
        guest.sh(f"kill -0 {pid} || {{ tail /run/usb.log; false; }}")


@slow
def test_pcie_errors_and_a_device_off_the_bus(guests):
    guest = guests.get(Guest, "--kernel=6.1")  # one of its own, since no reset mends this
    # With no driver, the audio function makes the recovery of its card fail.
    guest.sh(f"lab-bind vfio-pci {EDU} {GPU} {SPARE}; lab-bind none {AUDIO}")
    options = "--state-dir /run/faults"
    pid = guest.spawn(f"vfio-device-plugin serve --rescan-interval 3 {options}", "/run/aer.log")
    eventually(lambda: "libudev" in guest.read(f"/proc/{pid}/maps"))

    def logs(script, text):
        before = guest.read("/run/aer.log").count(text)
        guest.sh(script)
        eventually(lambda: guest.read("/run/aer.log").count(text) > before, 60)

    logs("lab-qemu fatal a0", f"{EDU} had a fatal PCIe error")
    logs(f"vfio-device-plugin quarantine --clear {EDU} {options}", f"{EDU} is Healthy")

    logs("lab-qemu nonfatal a2", f"{GPU} failed to recover")
    logs(f"lab-bind vfio-pci {AUDIO}; lab-qemu nonfatal a2", f"{GPU} is Healthy")

    # Once its port leads to another bus, a device's config space reads as all ones.
    away, back = (f"setpci -s 80:00.0 SECONDARY_BUS={n} SUBORDINATE_BUS={n}" for n in ("8e", "81"))
    logs(away, f"{SPARE} has fallen off the bus")
    logs(back, f"{SPARE} is Healthy")
    logs(away, f"{SPARE} has fallen off the bus")
    logs("lab-qemu fatal b0", f"{SPARE} had a fatal PCIe error")
    guest.sh(back)
    assert "fatal PCIe error" in guest.report(f"list {options}")[SPARE]["reason"]
    guest.end(pid)


@slow
def test_an_mdev_and_a_cdev_open_and_their_holders_are_seen(guests):
    guest = guests.get(Guest, "--kernel=full")
    guest.sh(
        f"echo {MDEV} > /sys/class/mdev_bus/mtty/mdev_supported_types/mtty-1/create; "
        f"lab-bind vfio-pci {EDU}"
    )
    mdev = serve_and_open(guest, "vfio.local/Single_port_serial", MDEV, "node")
    assert mdev["variables"] == {"MDEV_PCI_RESOURCE_VFIO_LOCAL_SINGLE_PORT_SERIAL": MDEV}
    cdev = serve_and_open(guest, "vfio.local/1234_11e8", EDU, "cdev")
    own = guest.sh(f"ls /sys/bus/pci/devices/{EDU}/vfio-dev").strip()
    assert cdev["nodes"] == [
        "/dev/vfio/vfio",
        f"/dev/vfio/{guest.group(EDU)}",
        "/dev/iommu",
        f"/dev/vfio/devices/{own}",
    ]
    assert mdev["named"] and cdev["named"]


@slow
def test_assign_changes_the_type_of_a_card_that_is_no_pci_device(guests):
    def declared(name):
        prepare = {"onDemand": True, "create": {"cards": [{"parent": "mtty"}]}}
        return resource(f"example.com/{name}", {"mdevType": name}, prepare=prepare)

    def run(arguments):
        return guest.run(f"VFIO_DP_CONFIG=mtty.yaml vfio-device-plugin {arguments}", 900)

    def types():
        return guest.run("readlink /sys/bus/mdev/devices/*/mdev_type")[1].replace("/", " ").split()

    guest = guests.get(Guest, "--kernel=full")
    guest.sh(
        "for mdev in /sys/bus/mdev/devices/*; do [ ! -e $mdev ] || echo 1 > $mdev/remove; done"
    )
    guest.write("mtty.yaml", config(declared("mtty-1"), declared("mtty-2")))
    status, shown = run("assign mtty --try")
    assert status == 0 and re.findall(r"mdevs of (\S+) +(\d+)", shown) == [
        ("mtty-1", "24"),
        ("mtty-2", "12"),
    ]
    assert types() == []

    assert run("assign mtty example.com/mtty-1")[0] == run("prepare")[0] == 0
    group = guest.sh("readlink /sys/bus/mdev/devices/*/iommu_group").split("/")[-1].strip()
    holder = guest.hold("node", f"/dev/vfio/{group}")
    assert run("assign mtty example.com/mtty-2")[0] == 0
    assert f"PID {holder}" in flat(run("prepare")[1]) and types().count("mtty-1") == 24
    guest.end(holder)
    assert run("prepare")[0] == 0
    assert (types().count("mtty-1"), types().count("mtty-2")) == (0, 12)
    assert run("assign mtty --host")[0] == run("prepare")[0] == 0
    assert types() == []
    guest.sh("rm /var/lib/vfio-device-plugin/assignments.json*")


@slow
def test_a_no_iommu_device_opens_only_where_it_is_allowed(guests):
    guest = guests.get(Guest, "--kernel=full", "--no-iommu")
    assert "the IOMMU is off" in guest.sh("vfio-device-plugin list")
    guest.sh(
        f"echo 1 > /sys/module/vfio/parameters/enable_unsafe_noiommu_mode; lab-bind vfio-pci {EDU}"
    )
    assert "allowNoIommu" in guest.report()[EDU]["reason"]
    guest.write(
        "unsafe.yaml", config(resource("example.com/edu", {"address": EDU}, allowNoIommu=True))
    )
    opened = serve_and_open(guest, "example.com/edu", EDU, "node", "--config=unsafe.yaml")
    assert (opened["nodes"], opened["named"]) == (["/dev/vfio/vfio", "/dev/vfio/noiommu-0"], True)


def test_selftest_passes_on_a_sound_device_and_explains_a_blocked_group(guest):
    guest.sh(f"lab-bind vfio-pci {EDU} {NIC} {GPU}; modprobe snd_hda_intel")
    assert "set up an interrupt (MSI)" in guest.sh(f"vfio-device-plugin selftest {EDU}")
    assert "A VM could start" in guest.sh(f"vfio-device-plugin selftest {NIC}")
    eventually(lambda: guest.driver(AUDIO) == "snd_hda_intel")
    status, output = guest.run(f"vfio-device-plugin selftest {GPU}")
    assert status == 1 and f"{AUDIO} is on driver snd_hda_intel" in output
    assert "interrupts" not in guest.run("vfio-device-plugin doctor")[1]


def test_selftest_changes_no_devices_health(guest):
    guest.sh(f"lab-bind vfio-pci {EDU}")
    guest.spawn("vfio-device-plugin serve", "/run/serve.log")
    eventually(lambda: "1 healthy" in guest.read("/run/serve.log"))
    guest.sh(f"for n in 1 2 3; do vfio-device-plugin selftest {EDU}; done")
    assert "Unhealthy" not in guest.read("/run/serve.log")
    guest.hold("group", EDU)  # which does, so the log was being written
    eventually(lambda: "Unhealthy" in guest.read("/run/serve.log"))


def test_bind_names_a_client_of_the_host_driver_and_loads_a_module_with_its_options(guest):
    guest.sh("modprobe snd_hda_intel")
    node = eventually(lambda: guest.run("ls /dev/snd/controlC* 2> /dev/null")[1].strip())
    pid = guest.hold("node", node)
    status, output = guest.run(f"vfio-device-plugin bind --yes {GPU}")
    assert status == 1 and f"PID {pid}" in output
    guest.end(pid)
    guest.sh("modprobe -r vfio-pci; echo options vfio-pci nointxmask=1 > /etc/modprobe.d/test.conf")
    try:
        guest.sh(f"vfio-device-plugin bind --yes {GPU}")
        assert guest.read("/sys/module/vfio_pci/parameters/nointxmask").strip() == "Y"
    finally:
        guest.sh("rm /etc/modprobe.d/test.conf")


@slow
def test_selftest_and_doctor_explain_a_missing_interrupt_remapping(guests):
    guest = guests.get(Guest, "--append=intremap=off")
    guest.sh(f"lab-bind vfio-pci {EDU}")
    for command in "doctor", f"selftest {EDU}":
        status, output = guest.run(f"vfio-device-plugin {command}")
        assert status == 1 and "does not remap interrupts" in flat(output)


@slow
def test_the_systemd_unit_brings_the_declared_state_back_after_a_reboot(guest):
    declared = config(
        resource("example.com/nic", {"address": NIC}, prepare=True),
        resource("example.com/vf", {"parent": PF}, prepare={"vfs": {PF: 2}}),
    )
    guest.sh("mkdir -p /etc/vfio-device-plugin")
    guest.write("/etc/vfio-device-plugin/config.yaml", declared)
    guest.sh(
        f"cp {TOP}/deploy/vfio-prepare.service /etc/systemd/system; systemctl enable vfio-prepare"
    )
    try:
        guest.reboot()
        guest.sh("systemctl start vfio-prepare")  # which waits for the run at boot
        assert guest.sh("journalctl -b -u vfio-prepare").count("Starting") == 1
        assert {guest.driver(a) for a in (NIC, "0000:85:00.1", "0000:85:00.2")} == {"vfio-pci"}
    finally:
        guest.sh("systemctl disable vfio-prepare")


@slow
def test_mdevs_are_made_offered_changed_and_removed_but_never_under_a_holder(guests):
    guest = guests.get(Guest, "--kernel=full")
    guest.sh("for d in /sys/bus/mdev/devices/*/remove; do [ ! -e $d ] || echo 1 > $d; done")

    def declare(*kinds):
        create = {"create": {"cards": [{"parent": "mtty"}], "perCard": 2}}
        resources = (resource("example.com/tty", {"mdevType": k}, prepare=create) for k in kinds)
        guest.write("next", config(*resources))
        guest.sh("mv next tty.yaml")

    def offered():
        devices = guest.report("list --config tty.yaml").values()
        return [each for each in devices if each["resource"] and each["healthy"]]

    def existing():
        return guest.sh("ls /sys/bus/mdev/devices").split()

    declare("Single port serial")
    guest.spawn("vfio-device-plugin serve --config tty.yaml", "/run/serve.log")
    guest.spawn(
        "vfio-device-plugin prepare --config tty.yaml --watch --restore", "/run/prepare.log"
    )
    first, _ = eventually(lambda: len(found := offered()) == 2 and found)
    assert "A VM could start" in guest.sh(f"vfio-device-plugin selftest {first['id']}")
    old, pid = existing(), guest.hold("node", f"/dev/vfio/{first['iommuGroup']}")
    declare("mtty-2")
    eventually(lambda: f"PID {pid}" in guest.read("/run/prepare.log"))
    assert existing() == old
    guest.end(pid)
    eventually(lambda: [each["mdevType"] for each in offered()] == ["mtty-2"] * 2)
    declare()
    eventually(lambda: not existing())
    guest.sh(f"lab-bind vfio-pci {EDU}")
    assert "to iommufd" in guest.sh(f"vfio-device-plugin selftest --interface cdev {EDU}")
    guests.close()  # this kernel lacks drivers that a reset needs
