"""Each container gets exactly what it asked for."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.sim.rig import Rig
from tests.support import GPUS, admit, config, health_becomes, nodes, refusal, resource, start

CARDS = {"0000:31:00.0": 7, "0000:4b:00.0": 5, "0000:b1:00.0": 21, "0000:ca:00.0": 19}
A, B = list(CARDS)[:2]


def add_cards(host):
    for address, group in CARDS.items():
        host.add(address, group=group)
        host.add(address[:-1] + "1", "10de:1aef", group=group)


@pytest.fixture(scope="module")
def plugin():
    with Rig() as rig:
        add_cards(rig.host)
        yield start(rig)


def test_two_gpus_come_with_two_groups_and_no_audio_address(plugin):
    (grant,) = plugin.allocate([B, A])
    assert dict(grant.envs) == {
        "PCI_RESOURCE_VFIO_LOCAL_10DE_2236": f"{A},{B}",
        "PCIDEVICE_VFIO_LOCAL_10DE_2236": f"{A},{B}",
    }
    assert [(d.host_path, d.container_path, d.permissions) for d in grant.devices] == [
        (node, node, "rwm") for node in ("/dev/vfio/vfio", "/dev/vfio/7", "/dev/vfio/5")
    ]


@given(
    st.lists(st.lists(st.sampled_from(list(CARDS)), min_size=1, unique=True), max_size=5),
    st.randoms(),
)
def test_any_batch_equals_its_requests_answered_one_at_a_time(plugin, batch, random):
    together = plugin.allocate(*batch)
    assert len(together) == len(batch)
    for index in random.sample(range(len(batch)), len(batch)):
        asked = batch[index]
        assert plugin.allocate(random.sample(asked, len(asked))) == [together[index]]
        assert set(together[index].envs.values()) == {",".join(sorted(asked))}
        assert sorted(nodes(together[index])) == sorted(
            f"/dev/vfio/{n}" for n in ["vfio", *map(CARDS.get, asked)]
        )


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        (["0000:99:00.0"], "is not a device of"),
        (["0000:31:00.1"], "is not a device of"),
        (["../../etc\n"], "'../../etc\\n' is not a device of"),
        ([B, B], "is repeated"),
    ],
)
def test_one_bad_id_fails_the_whole_call(plugin, ids, cause):
    assert cause in refusal(plugin.allocate, [A], ids)


def test_allocate_answers_from_the_last_look_and_the_gate_looks_again(rig, host):
    add_cards(host)
    plugin = start(rig, GPUS, "--rescan-interval=3600")
    host.bind("0000:31:00.1", "snd_hda_intel")  # which changes nothing in /dev/vfio
    admit(rig, "pod", {GPUS: [A]})
    assert "0000:31:00.1 is on driver snd_hda_intel" in refusal(plugin.pre_start, [A])
    health_becomes(rig, GPUS, {address: address != A for address in CARDS})
    assert "0000:31:00.1 is on driver snd_hda_intel" in refusal(plugin.allocate, [A])


def test_where_there_is_no_gate_allocate_looks_again_itself(rig, host):
    add_cards(host)
    plugin = start(rig, GPUS, "--rescan-interval=3600", "--handoff-guard=false")
    host.bind("0000:31:00.1", "snd_hda_intel")  # which changes nothing in /dev/vfio
    assert "0000:31:00.1 is on driver snd_hda_intel" in refusal(plugin.allocate, [A])
    health_becomes(rig, GPUS, {address: address != A for address in CARDS})
    host.renumber(5, 50)
    assert nodes(plugin.allocate([B])[0]) == ["/dev/vfio/vfio", "/dev/vfio/50"]
    host.set(B, "device", "0x1234")
    assert "is now a 10de:1234" in refusal(plugin.allocate, [B])


def test_the_variable_is_spelled_as_kubevirt_reads_it(rig, host):
    host.add(A, group=1)
    rig.configure(config(resource("vfio.example.com/tesla-t4", {"address": A})))
    (grant,) = start(rig, "vfio.example.com/tesla-t4").allocate([A])
    assert grant.envs["PCI_RESOURCE_VFIO_EXAMPLE_COM_TESLA-T4"] == A
