"""Each parser gives a result or its own clear error, whatever it is fed."""

import gzip
import json
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from deviceplugin.config import scalars, schema
from deviceplugin.config.errors import ConfigError
from deviceplugin.core import names
from deviceplugin.core.reasons import Refused
from deviceplugin.core.selection.resources import Config
from deviceplugin.core.state.usage import Usage
from deviceplugin.host.devices import pciids
from deviceplugin.host.pods import cgroups, kubelet
from deviceplugin.importers import combining, configfile, drafts, plugins, sriovconfig
from deviceplugin.importers.configfile import Configured
from deviceplugin.importers.entrylist import ThisNode
from deviceplugin.importers.today import NamesToday
from deviceplugin.kubevirt import patching, reader, supply
from deviceplugin.look import facts
from deviceplugin.snapshot import archive
from deviceplugin.store.directory import Store
from deviceplugin.store.documents import Bindings, Ledger, Quarantine
from tests.sim.host import Host
from tests.support import TOP, machine_of, read_host

FORMAT_1 = TOP / "tests/data/format-1"
NOISE = st.binary(max_size=8) | st.sampled_from(
    [b"[", b"{", b": ", b"&a ", b"*a", b"!!int ", b"<<: ", b"\n", b"null", b"-1"]
)
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.text(max_size=8)
    | st.sampled_from(["10de:2236", "a.io/x", "e#0-3"])
)
ANYTHING = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


@st.composite
def damaged(draw, *samples):
    data = bytearray(draw(st.sampled_from(samples)))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 6))] = draw(NOISE)
    return bytes(data)


@st.composite
def reshaped(draw, value):
    """Still JSON, with one value somewhere replaced by anything."""
    if not (value and isinstance(value, dict | list)) or draw(st.integers(0, 5)) == 0:
        return draw(ANYTHING)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    changed = value.copy()
    changed[key] = draw(reshaped(value[key]))
    return changed


def variants(value):
    return damaged(json.dumps(value).encode()) | reshaped(value).map(
        lambda each: json.dumps(each).encode()
    )


@pytest.fixture
def paths(tmp_path):
    (tmp_path / "device-plugins").mkdir()
    return machine_of(tmp_path)


EXAMPLES = [path.read_bytes() for path in sorted(TOP.glob("examples/config-*.yaml"))]


@given(damaged(*EXAMPLES) | st.one_of(*(variants(yaml.safe_load(each)) for each in EXAMPLES)))
def test_configurations(data):
    try:
        assert all(names.parse_resource_name(r.name) for r in schema.parse(data, "file").resources)
    except ConfigError as error:
        assert str(error).startswith("file: ")


@given(
    st.text()
    | damaged(b"0000:3b:00.0", b"0-7,9", b"3b:0[01].*").map(lambda data: data.decode("latin-1"))
)
def test_addresses_and_selector_values(text):
    for parse in scalars.SELECTOR_VALUES.values():
        with suppress(ValueError):
            assert all(isinstance(value, str) and value for value in parse(text.strip()))
    with suppress(ValueError):
        address = names.parse_address(text)
        assert names.ADDRESS.fullmatch(address) and names.parse_address(address) == address


@given(damaged(b"10de  NVIDIA\n\t2236  A10\n\t\t10de 1482  Board\nC 03  Display\n\t00  VGA\n"))
def test_pci_ids(tmp_path, data):
    (tmp_path / "pci.ids").write_bytes(data)
    found = pciids.read(str(tmp_path / "pci.ids"), ["10de:2236", None])
    assert found.keys() <= {"10de:2236"} and all(found.values())


@given(
    st.sampled_from(
        ["vendor", "class", "numa_node", "aer_dev_fatal", "power_state", "subsystem_device"]
    ),
    damaged(b"0x10de\n", b"TOTAL_ERR_FATAL 1\n"),
)
def test_sysfs_values(name, data):
    with tempfile.TemporaryDirectory() as root:
        host = Host(Path(root))
        (host.directory(host.add("01:00.0", group=1)) / name).write_bytes(data)
        sound = host.add("02:00.0", group=2)
        node = facts.state_with(read_host(machine_of(root)), Config(serve_all=True), Usage())
    statuses = {i: node.status(device) for i, device in node.inventory.devices.items()}
    assert len(statuses) == 2 and statuses[sound].reason is None


UID = "0b5c9a1e-7d42-4f6a-9c3b-2e8f1a6d5c47"
CGROUPS = [
    f"0::/../../pod{UID}/abc",
    f"3:pids:/kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice/a.scope\n0::/",
]


@given(damaged(*map(str.encode, CGROUPS)))
def test_cgroup_paths(data):
    assert [cgroups.pod_in(path) for path in (*CGROUPS, "0::/podman/abc")] == [UID, UID, None]
    text = data.decode(errors="replace")
    assert (cgroups.pod_in(text) or "") in text.replace("_", "-")


@pytest.mark.parametrize("kind", [Ledger, Quarantine, Bindings])
@given(st.data())
def test_state_files(paths, kind, data):
    store = Store(paths.host_root, paths)
    Path(store.directory, kind.FILE).write_bytes(
        data.draw(variants(json.loads((FORMAT_1 / kind.FILE).read_text())))
    )
    try:
        stored = store.load(kind)
    except Refused as refusal:
        assert kind.FILE in str(refusal)
    else:
        store.save(stored)
        assert store.load(kind) == stored


ENTRY = {
    "PodUID": "u",
    "ResourceName": "a.io/x",
    "DeviceIDs": {"-1": ["1"]},
    "AllocResp": "GgUSA2Rldg==",
}


@given(variants({"Data": {"PodDeviceEntries": [ENTRY], "RegisteredDevices": {"a.io/x": ["1"]}}}))
def test_kubelets_checkpoint(paths, data):
    Path(paths.checkpoint).write_bytes(data)
    try:
        assert len(kubelet.read_checkpoint(paths).assignments) <= 1
    except kubelet.CheckpointError as error:
        assert "checkpoint" in str(error)


PACKED = (FORMAT_1 / "snapshot.tar.gz").read_bytes()


@given(damaged(PACKED) | damaged(gzip.decompress(PACKED)).map(gzip.compress))
def test_snapshots(tmp_path, data):
    (tmp_path / "snapshot").write_bytes(data)
    with tempfile.TemporaryDirectory() as root:
        try:
            archive.unpack(str(tmp_path / "snapshot"), root)
        except archive.SnapshotError as error:
            assert "not a usable snapshot" in str(error)
        assert all(path.resolve().is_relative_to(root) for path in Path(root).rglob("*"))


PERMITTED = {"pciHostDevices": [{"pciVendorSelector": "10de:2236", "resourceName": "a.io/x"}]}
SRIOV = {
    "resourceName": "x",
    "selectors": [{"vendors": ["8086"], "pfNames": ["eth0#0-3"], "drivers": ["vfio-pci"]}],
}


@given(
    variants({"kind": "KubeVirt", "spec": {"configuration": {"permittedHostDevices": PERMITTED}}})
    | variants({"resourceList": [SRIOV]})
)
def test_imports(paths, tmp_path, data):
    file, draft = tmp_path / "theirs", drafts.Draft(NamesToday())
    file.write_bytes(data)
    with suppress(ConfigError):
        plugins.from_sriov(draft, sriovconfig.read(str(file), "", None), read_host(paths))
    with suppress(ConfigError):
        cluster = reader.read(str(file))
        plugins.add_external(draft, plugins.from_kubevirt(draft, cluster), ())
        state = facts.state_with(read_host(paths), Config(), Usage())
        json.dumps(patching.patch(supply.on_node(state, ()), cluster))
    kept, found = combining.combined(draft, Configured(), read_host(paths), ThisNode("node-1"))
    text = configfile.render(kept, found, as_values=False)
    written = schema.parse(text.encode(), "draft")
    assert len(written.resources) == len(draft.resources)
