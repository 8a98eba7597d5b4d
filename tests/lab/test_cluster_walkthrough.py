"""A new user on a fresh host, who types only what the commands print."""

import re

import yaml

from tests.lab.cluster import qemu
from tests.lab.conftest import AUDIO, GPU
from tests.lab.guest import eventually


def test_from_doctors_first_complaint_to_qemu_with_the_card(bare_cluster):
    cluster = bare_cluster
    cluster.stop_plugin()
    cluster.sh("rm -rf /var/lib/vfio-device-plugin; modprobe snd_hda_intel")
    eventually(lambda: cluster.driver(AUDIO) == "snd_hda_intel")

    def typed(command):
        output = cluster.run(command)[1]
        print(f"$ {command}\n{output}")
        return output, re.findall("`(vfio-device-plugin [^`]+)`", output)

    _, (look, bind) = typed("vfio-device-plugin doctor")
    assert GPU in typed(look)[0]
    plan, (doctor, init) = typed(f"echo y | {bind}")
    assert f"{AUDIO} (8086:293e): snd_hda_intel -> vfio-pci" in plan
    assert "Faults: 0" in typed(doctor)[0]
    assert "helm upgrade --install" in typed(f"{init} --values values.yaml")[0]

    cluster.install(yaml.safe_load(cluster.read("/root/values.yaml")))
    example = yaml.safe_load(
        cluster.in_plugin("vfio-device-plugin kubevirt --pod vfio.local/1234_1111")
    )
    limits = example["spec"]["containers"][0]["resources"]["limits"]
    pod = cluster.pod("vm", limits, then=qemu("PCI_RESOURCE_VFIO_LOCAL_1234_1111")).started()
    assert "PCI device 1234:1111" in pod.output
