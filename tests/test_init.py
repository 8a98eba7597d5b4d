"""`init` keeps the names that devices have today: from `serve`, or from another plugin."""

import json

import pytest
import yaml

from deviceplugin.core.devices.device import Device, MdevType
from deviceplugin.importers.nvidia import nvidia_name
from tests.support import GPUS, config, flat, render, report, resource, start

GPU, AUDIO = "0000:01:00.0", "0000:01:00.1"
UUID = "f715f63c-0d00-4007-9c5a-b07b0c6c05de"
USB = {"resourceName": "a.io/key", "selectors": [{"vendor": "0072", "product": "1e04"}]}


@pytest.fixture(autouse=True)
def _card(host):
    host.add(GPU, group=1)
    host.add(AUDIO, "10de:1aef", group=1, pci_class="040300")


def file(rig, document):
    path = rig.directory / "theirs.json"
    path.write_text(json.dumps(document))
    return str(path)


def kubevirt(permitted):
    return {"kind": "KubeVirt", "spec": {"configuration": {"permittedHostDevices": permitted}}}


def adopt(rig, *options):
    """What is advertised under the configuration that `init` writes, and its notes."""
    result = rig.run("init", str(rig.config_file), *options)
    assert result.returncode == 0, result.stderr
    return {i: d["resource"] for i, d in report(rig).items() if d["resource"]}, flat(result.stderr)


def test_init_changes_nothing_that_is_served_and_overwrites_nothing_unasked(rig, host):
    host.write("usr/share/misc/pci.ids", "10de  N\n\t2236  A10\x85resources: evil")
    host.add("02:00.0", "1e04:0072", group=2, driver=None, pci_class="020000")
    assert adopt(rig)[0] == {GPU: GPUS}
    assert '#     - id: "1e04:0072"' in rig.config_file.read_text()
    rig.configure("resources: []  # mine")
    assert rig.run("init", str(rig.config_file)).returncode == 1
    assert rig.config_file.read_text().endswith("# mine")
    assert adopt(rig, "--force")[0] == {GPU: GPUS}
    assert "DaemonSet" in [
        manifest["kind"] for manifest in render(rig.run("init", "--values").stdout)
    ]


def test_kubevirts_resources_keep_their_names(rig):
    pci = [
        {"pciVendorSelector": i, "resourceName": n}
        for i, n in [("10DE:2236", "a.io/gpu"), ("10DE:1AEF", "a.io/audio"), ("bad", "a.io/bad")]
    ]
    served, notes = adopt(
        rig, "--from-kubevirt", file(rig, kubevirt({"pciHostDevices": pci, "usb": [USB]}))
    )
    assert served == {GPU: "a.io/gpu", AUDIO: "a.io/audio"}
    assert "not carried over: a.io/bad" in notes and "a.io/key" in rig.config_file.read_text()


def test_an_import_does_not_take_our_own_resources_for_another_plugins(rig):
    ours = [resource(GPUS, {"id": "10de:2236"}), resource("a.io/key", {"usbId": "0072:1e04"})]
    rig.configure(config(*ours))
    external = {"externalResourceProvider": True}
    permitted = {
        "pciHostDevices": [{"pciVendorSelector": "10DE:2236", "resourceName": GPUS, **external}],
        "usb": [{"resourceName": "a.io/key", **external}],
    }
    options = "--config", str(rig.config_file), "--from-kubevirt", file(rig, kubevirt(permitted))

    # Until `serve` runs, the names may be configured for other nodes and still be another's here.
    assert f"from serving {GPUS}" in flat(rig.run("init", *options).stderr)
    start(rig)
    rig.plugin("a.io/key")
    said = flat(rig.run("init", *options).stderr)
    assert "from serving" not in said and "not carried over" not in said
    assert said.count("is configured already") == 2


def test_an_entry_with_two_faults_is_noted_without_our_own_line_numbers(rig):
    permitted = {
        "pciHostDevices": [{"pciVendorSelector": "10DE:2236", "resourceName": "a.io/gpu"}],
        "mediatedDevices": [{"mdevNameSelector": "", "resourceName": "bad name"}],
    }
    _, notes = adopt(rig, "--from-kubevirt", file(rig, kubevirt(permitted)))
    assert "needs a domain" in notes and "expected a value" in notes
    assert "draft" not in notes


@pytest.mark.parametrize("target", [[], ["-"]], ids=["no file", "a dash"])
def test_the_steps_after_an_import_to_standard_output_name_no_file(rig, target):
    pci = [{"pciVendorSelector": "10DE:2236", "resourceName": "a.io/gpu"}]
    theirs = file(rig, kubevirt({"pciHostDevices": pci}))
    said = flat(rig.run("init", *target, "--from-kubevirt", theirs).stderr)
    assert "Save that as FILE" in said and "--config FILE" in said


def test_the_sriov_plugins_resources_keep_their_names(rig, host):
    pf = host.add(
        "02:00.0",
        "8086:1572",
        group=2,
        driver="i40e",
        pci_class="020000",
        attributes={"net/ens1/mtu": 1},
    )
    vfs = [host.add_vf(pf, n, f"02:01.{n}", group=10 + n) for n in range(4)]
    theirs = [
        {
            "resourceName": "a",
            "selectors": {"pfNames": ["ens1#0,2-2"], "IsRdma": True, "SelectorObj": None},
        },
        {
            "ResourceName": "b",
            "resourcePrefix": "x.io",
            "selectors": [{"rootDevices": [f"{pf}#3"], "drivers": ["vfio-pci"]}],
        },
        {"resourceName": "kernel", "selectors": {"drivers": ["iavf"]}},
        {"resourceName": "aux", "deviceType": "auxNetDevice"},
    ]
    served, notes = adopt(rig, "--from-sriov", file(rig, {"resourceList": theirs}))
    assert served == {vfs[0]: "intel.com/a", vfs[2]: "intel.com/a", vfs[3]: "x.io/b"}
    assert all(
        text in notes for text in ("isRdma of intel.com/a", "intel.com/kernel", "intel.com/aux")
    )


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("TU104GL [Tesla T4]", "TU104GL_TESLA_T4"),
        ("TU106 [GeForce RTX 2060 Rev. A]", "TU106_GEFORCE_RTX_2060_REV__A"),
        ("AD106M [GeForce RTX 4070 Max-Q / Mobile]", "AD106M_GEFORCE_RTX_4070_MAXQ___MOBILE"),
        (None, "3182"),
    ],
)
def test_nvidias_naming_rule(model, expected):
    assert nvidia_name(Device(GPU, "10de:3182"), model) == f"nvidia.com/{expected}"
    assert (
        nvidia_name(Device(UUID, mdev=MdevType("n-1", "GRID T4-2Q")), model)
        == "nvidia.com/GRID_T4-2Q"
    )


def test_nvidias_names_are_merged_where_shared_and_named_where_invalid(rig, host):
    database = rig.directory / "pci.ids"
    database.write_text(
        "10de  N\n\t2236  GA100 [A100]\n\t20f1  GA100 [A100]\n\t1aef  Audio\n\t24fa  Ends in /\n"
    )
    twin, _ = host.add("02:00.0", "10de:20f1", group=2), host.add("03:00.0", "10de:24fa", group=3)
    served, notes = adopt(rig, "--nvidia-names", f"--pci-ids={database}")
    assert served == {
        GPU: "nvidia.com/GA100_A100",
        twin: "nvidia.com/GA100_A100",
        AUDIO: "nvidia.com/AUDIO",
    }
    assert "not carried over: nvidia.com/ENDS_IN__" in notes


def built_in(selector, name, **more):
    return {"pciVendorSelector": selector, "resourceName": name, **more}


def test_a_hyperconverged_v1_is_imported(rig):
    permitted = {"pciHostDevices": [{"pciDeviceSelector": "10DE:2236", "resourceName": "a.io/gpu"}]}
    body = {
        "apiVersion": "hco.kubevirt.io/v1",
        "kind": "HyperConverged",
        "spec": {"virtualization": {"permittedHostDevices": permitted}},
    }
    assert adopt(rig, "--from-kubevirt", file(rig, body))[0] == {GPU: "a.io/gpu"}


def test_of_entries_with_one_selector_the_one_that_has_the_device_today_gets_it(rig):
    entries = [
        built_in("10de:2236", "a.io/other", externalResourceProvider=True),
        built_in("10de:2236", "a.io/hidden"),
        built_in("10DE:2236", "a.io/last"),
        built_in(" 10de:2236", "a.io/odd"),
    ]
    served, notes = adopt(rig, "--from-kubevirt", file(rig, kubevirt({"pciHostDevices": entries})))
    assert served == {GPU: "a.io/last"}
    assert all(f"not carried over: a.io/{name}" in notes for name in ("other", "hidden", "odd"))


def test_another_plugins_entries_are_named_and_the_steps_come_in_their_safe_order(rig):
    entries = [
        built_in("10de:2236", f"nvidia.com/{n}", externalResourceProvider=True) for n in "ab"
    ]
    theirs = file(rig, kubevirt({"pciHostDevices": entries}))
    served, notes = adopt(rig, "--values", "--from-kubevirt", theirs)
    assert served == {GPU: "nvidia.com/a"}
    assert "nvidia.com/b: it would get nothing, since nvidia.com/a" in notes
    steps = ["apply the patch", "stop NVIDIA's kubevirt-gpu-device-plugin", "helm upgrade"]
    assert sorted(steps, key=notes.index) == steps


@pytest.fixture
def pools(host):
    """Pools of VFs for the kernel, for RDMA and for VMs, as the operator writes them."""
    vfs = {}
    for bus, driver in (2, "iavf"), (3, "mlx5_core"), (4, "vfio-pci"):
        interface = {f"net/ens{bus}/mtu": 1}
        pf = host.add(
            f"0{bus}:00.0", group=bus, driver="ice", pci_class="020000", attributes=interface
        )
        vfs[driver] = [
            host.add_vf(pf, n, f"0{bus}:01.{n}", group=10 * bus + n, driver=driver)
            for n in range(2)
        ]
    listed = [
        {"resourceName": "kernel", "selectors": {"pfNames": ["ens2"], "IsRdma": False}},
        {"resourceName": "rdma", "selectors": {"pfNames": ["ens3"], "IsRdma": True}},
        {"resourceName": "far", "selectors": {"pfNames": ["ens9"]}},
        {
            "resourceName": "vms",
            "selectors": {"pfNames": ["ens4"], "rootDevices": ["0000:04:00.0"]},
        },
    ]
    return json.dumps({"resourceList": listed}, indent="\t"), vfs["vfio-pci"]


def config_map(**data):
    return {"kind": "ConfigMap", "data": data}


@pytest.mark.parametrize(
    ("wrap", "options", "prefix"),
    [
        (json.loads, [], "intel.com"),
        (json.loads, ["--resource-prefix=b.io"], "b.io"),
        (lambda text: config_map(**{"config.json": text}), [], "intel.com"),
        (
            lambda text: {"items": [config_map(a="1"), config_map(**{"config.json": text})]},
            [],
            "intel.com",
        ),
        (
            lambda text: config_map(**{"node-1": text, "n2": '{"resourceList":null}'}),
            [],
            "openshift.io",
        ),
    ],
)
def test_only_the_pool_on_vfio_is_taken_over(rig, pools, wrap, options, prefix):
    text, vfs = pools
    served, notes = adopt(rig, "--from-sriov", file(rig, wrap(text)), *options)
    assert served == dict.fromkeys(vfs, f"{prefix}/vms")
    assert all(f"not carried over: {prefix}/{name}" in notes for name in ("kernel", "rdma", "far"))


def test_an_import_from_standard_input(rig, pools):
    assert "name: intel.com/vms" in rig.run("init", "--from-sriov=-", typed=pools[0]).stdout


def test_an_imported_pool_can_be_prepared_or_the_import_says_why_not(rig, host, pools):
    listed = [
        {"resourceName": "exact", "selectors": {"pfNames": ["ens4#0"], "drivers": ["vfio-pci"]}},
        {"resourceName": "wide", "selectors": {"vendors": ["10de"], "drivers": ["vfio-pci"]}},
    ]
    _, notes = adopt(rig, "--from-sriov", file(rig, {"resourceList": listed}))
    assert "intel.com/wide selects by `driver`, so `prepare` cannot bind" in notes
    drafted = yaml.safe_load(rig.config_file.read_text())["resources"]
    rig.configure(config(*({**each, "prepare": True} for each in drafted)))
    host.bind(pools[1][0], None)
    assert pools[1][0] in rig.run("prepare", "--dry-run").stdout


def test_a_device_that_would_change_its_name_is_named(rig):
    rig.kubelet.others = {"b.io/today": [GPU]}
    rig.kubelet.start()
    theirs = file(rig, kubevirt({"pciHostDevices": [built_in("10de:2236", "a.io/gpu")]}))
    assert (
        f"{GPU}, today b.io/today, would become a.io/gpu"
        in adopt(rig, "--from-kubevirt", theirs)[1]
    )


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ([], [f"{GPUS}_vgpu_1150", f"{GPUS}_vgpu_1151"]),
        (["--nvidia-names"], ["nvidia.com/NVIDIA_L40S-4Q", "nvidia.com/A10_VGPU_1151"]),
    ],
)
def test_vgpu_profiles_are_kept_apart_from_each_other_and_from_whole_cards(
    rig, host, options, names
):
    host.write("usr/share/misc/pci.ids", "10de  N\n\t2236  A10")
    card = host.add("02:00.0", group=2, driver="nvidia")
    vfs = [host.add_vf(card, n, f"02:01.{n}", group=10 + n, driver="nvidia") for n in range(3)]
    for n, (vf, profile) in enumerate(zip(vfs, [1150, 1151, 0], strict=True)):
        host.set(vf, "nvidia/current_vgpu_type", profile)
        host.node(10 + n).touch()
    host.set(vfs[2], "nvidia/creatable_vgpu_types", "ID    : vGPU Name\n1150  : NVIDIA L40S-4Q")
    served, _ = adopt(rig, *options)
    assert [served[vf] for vf in vfs[:2]] == names and served[GPU] not in names
