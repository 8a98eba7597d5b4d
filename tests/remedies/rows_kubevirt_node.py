"""The remedies of `kubevirt` and `doctor --kubevirt` on a node, which read KubeVirt from a file."""

import json
import re

import yaml

from tests.permitting import FLUX, HCO, OWNED, built_in, merged
from tests.remedies.table import Trouble, command, doctor, output_of, row
from tests.support import config, resource
from tests.test_kubevirt import GPU, UUID, add_mdev, external, permitted_in, theirs

DRIVES = resource("a.io/drives", {"id": "144d:a808"})
T4 = resource("a.io/vgpu", {"mdevType": "GRID T4-2Q"})


class _Saved:
    """KubeVirt's resource in a file, as `kubectl get` would print it after each change."""

    def __init__(self, rig, body):
        self._rig = rig
        self._file = rig.directory / "kubevirt.json"
        self.path = str(self._file)
        self.replace(body)

    def replace(self, body):
        self.body = body
        self._file.write_text(json.dumps(body))

    def merge(self, patch):
        self.replace(merged(self.body, patch))

    def apply_our_patch(self):
        self.merge(yaml.safe_load(command(self._rig, "kubevirt", self.path).stdout))

    def doctor(self):
        return doctor(self._rig, f"--kubevirt={self.path}")

    def notes(self):
        return output_of(self._rig, "kubevirt", self.path)


def _one_gpu(rig, **settings):
    rig.host.add("01:00.0", group=1)
    rig.configure(config({**GPU, **settings}))


@row(
    "kubevirt.checks.node_remedy",
    problem="a.io/gpu is not in KubeVirt's permittedHostDevices",
    remedy="run `kubectl vfio kubevirt --permit`; without `cluster.enabled`, "
    "run `vfio-device-plugin kubevirt FILE` on that resource, and apply the patch that it prints",
)
def name_is_not_permitted(rig):
    _one_gpu(rig)
    saved = _Saved(rig, theirs({}))
    return Trouble(look=saved.doctor(), follow=lambda _: saved.apply_our_patch())


@row(
    "kubevirt.checks._gate_findings",
    problem="KubeVirt's feature gate HostDevicesWithDRA is off",
    remedy="a HyperConverged has no setting for it, so use `api: device-plugin`; or take it out of "
    "KubeVirt's `disabledFeatureGates` by the unsupported annotation "
    "`kubevirt.kubevirt.io/jsonpatch` on the HyperConverged",
)
def hyperconverged_turns_the_gate_for_claims_off(rig):
    _one_gpu(rig, api="dra")
    gates = {"developerConfiguration": {"disabledFeatureGates": ["HostDevicesWithDRA"]}}
    both = [theirs(None, HCO), theirs(None, settings=gates, metadata=OWNED)]
    saved = _Saved(rig, {"kind": "List", "items": both})
    return Trouble(look=saved.doctor(), follow=lambda _: rig.configure(config(GPU)))


@row(
    "kubevirt.checks.claim_findings",
    problem="cannot find a device that comes by our claims",
    remedy="upgrade KubeVirt to 1.9, or use `api: device-plugin`",
)
def kubevirt_is_too_old_for_claims(rig):
    _one_gpu(rig, api="dra")
    saved = _Saved(rig, theirs(None, status={"observedKubeVirtVersion": "v1.7.1"}))
    upgrade = {"status": {"observedKubeVirtVersion": "v1.9.0"}}
    return Trouble(look=saved.doctor(), follow=lambda _: saved.merge(upgrade))


_RIVAL_ENTRY = {
    "problem": "KubeVirt's own plugin serves 10DE:2236 as b.io/a10",
    "remedy": "remove the entry b.io/a10 from permittedHostDevices; "
    "or if VMs ask for that name, give it to our resource, and permit that",
}


@row("kubevirt.checks._rival_entries", **_RIVAL_ENTRY)
def kubevirts_entry_for_our_card_is_not_needed(rig):
    _one_gpu(rig)
    saved = _Saved(rig, theirs({"pciHostDevices": [built_in("10DE:2236", "b.io/a10")]}))
    return Trouble(look=saved.doctor(), follow=lambda _: saved.replace(theirs({})))


@row("kubevirt.checks._rival_entries", **_RIVAL_ENTRY)
def vms_ask_for_our_card_by_kubevirts_name(rig):
    _one_gpu(rig)
    saved = _Saved(rig, theirs({"pciHostDevices": [built_in("10DE:2236", "b.io/a10")]}))

    def follow(_remedy):
        rig.configure(config({**GPU, "name": "b.io/a10"}))
        saved.apply_our_patch()
        assert "KubeVirt" not in saved.doctor()()

    return Trouble(look=saved.doctor(), follow=follow)


@row(
    "kubevirt.checks._rival_mdev_makers",
    problem="KubeVirt makes mediated devices (GRID_T4-2Q), and so does a.io/vgpu",
    remedy="apply the patch that it prints; "
    "only then take the types of our cards out of its mediatedDevicesConfiguration",
)
def kubevirt_makes_mdevs_too(rig):
    add_mdev(rig.host)
    rig.configure(config({**T4, "prepare": {"create": {"cards": [{"address": "02:00.0"}]}}}))

    def making(*types):
        return {"mediatedDevicesConfiguration": {"mediatedDeviceTypes": list(types)}}

    saved = _Saved(rig, theirs({}, settings=making("GRID_T4-2Q")))

    def follow(_remedy):
        saved.apply_our_patch()
        saved.merge({"spec": {"configuration": making()}})
        assert "KubeVirt deletes" not in saved.doctor()()

    return Trouble(look=saved.doctor(), follow=follow)


@row(
    "kubevirt.patchnotes._on_other_vms",
    problem="this replaces the lists that KubeVirt has now",
    remedy="give it the KubeVirt resource to merge with, or run `kubectl vfio kubevirt --permit`",
)
def patch_made_without_the_resource(rig):
    _one_gpu(rig)
    typed = ["kubevirt"]
    return Trouble(
        look=lambda: output_of(rig, *typed)(),
        follow=lambda _: typed.append(_Saved(rig, theirs({})).path),
    )


@row(
    "kubevirt.patchnotes._on_unspelled_types",
    problem="a.io/vgpu does not spell its types as sysfs does",
    remedy="give each selector its exact `mdevType`",
)
def mdev_is_selected_by_its_uuid_alone(rig):
    add_mdev(rig.host)
    rig.configure(config(resource("a.io/vgpu", {"address": UUID})))
    spelled = config(resource("a.io/vgpu", {"address": UUID, "mdevType": "GRID T4-2Q"}))
    return Trouble(look=_Saved(rig, theirs({})).notes(), follow=lambda _: rig.configure(spelled))


@row(
    "kubevirt.patchnotes.for_patching_by_hand",
    problem="Flux manages this resource, and may undo the patch",
    remedy="merge the patch into the source of the resource instead",
)
def patch_by_hand_for_a_resource_of_flux(rig):
    _one_gpu(rig)
    saved = _Saved(rig, theirs({}, metadata=FLUX))
    return Trouble(look=saved.notes(), follow=lambda _: saved.apply_our_patch())


@row(
    "kubevirt.patchnotes.for_patching_by_hand",
    problem="the HyperConverged operator owns this KubeVirt resource",
    remedy="run this on the output of `kubectl get hyperconverged -A -o yaml`, "
    "and patch that instead",
)
def patch_by_hand_for_a_kubevirt_of_hyperconverged(rig):
    _one_gpu(rig)
    saved = _Saved(rig, theirs({}, metadata=OWNED))

    def follow(_remedy):
        saved.replace({"kind": "List", "items": [theirs(None, HCO)]})
        patch = yaml.safe_load(command(rig, "kubevirt", saved.path).stdout)
        entry = external("10de:2236", "a.io/gpu", "pciDeviceSelector")
        assert permitted_in(patch, HCO) == {"pciHostDevices": [entry]}

    return Trouble(look=saved.notes(), follow=follow)


@row(
    "kubevirt.patchnotes.on_effects",
    problem="KubeVirt deletes the mediated devices of type nvidia-231",
    remedy="remove the other entry for that type, and run this again",
)
def hyperconverged_has_our_type_in_another_entry(rig):
    rig.configure(config(resource("a.io/vgpu", {"mdevType": "nvidia-231"})))
    other = built_in("nvidia-231", "b.io/t4", "mdevNameSelector")
    saved = _Saved(rig, theirs({"mediatedDevices": [other]}, HCO))
    return Trouble(look=saved.notes(), follow=lambda _: saved.replace(theirs({}, HCO)))


def _example(rig, flags, mend):
    """The trouble of an example with the list `flags`, which `mend` may change."""

    def follow(remedy):
        mend(remedy)
        result = command(rig, "kubevirt", *flags)
        assert (result.exit_code, result.stderr) == (0, ""), result.exception

    return Trouble(look=lambda: output_of(rig, "kubevirt", *flags)(), follow=follow)


def _add_drives(rig, *serials):
    for number, serial in enumerate(serials, start=2):
        rig.host.add(
            f"0{number}:00.0",
            "144d:a808",
            group=number,
            driver="nvme",
            pci_class="010802",
            attributes={"nvme/nvme0/serial": serial},
        )


@row(
    "kubevirt.examples._no_such_serial",
    problem="no device of a.io/drives has the serial s3",
    remedy="give one of these: S1, S2",
)
def serial_is_mistyped_for_a_claim(rig):
    _add_drives(rig, "S1", "S2")
    rig.configure(config({**DRIVES, "api": "dra"}))
    flags = ["--vm=a.io/drives", "--serial=S3"]
    return _example(rig, flags, lambda remedy: flags.append(f"--serial={remedy.split()[-1]}"))


@row(
    "kubevirt.examples._no_such_serial",
    problem="no device of a.io/gpu has the serial s3",
    remedy="leave --serial out",
)
def serial_for_devices_that_have_none(rig):
    _one_gpu(rig)
    flags = ["--vm=a.io/gpu", "--serial=S3"]
    return _example(rig, flags, lambda _: flags.pop())


def _drive_gets_its_own_resource(rig, serial):
    _add_drives(rig, "S1", "S2")
    rig.configure(config(DRIVES))
    flags = ["--vm=a.io/drives", f"--serial={serial}"]

    def mend(remedy):
        own = yaml.safe_load(re.search("`(.*)`", remedy)[1].replace("SERIAL", "S2"))
        rig.configure(config({"name": "a.io/own", **own}, DRIVES))
        flags[:] = "--vm=a.io/own", "--serial=S2"

    return _example(rig, flags, mend)


_OWN_RESOURCE = "put a resource with `selectors: ...` before it, and ask for that one"


@row(
    "kubevirt.examples._own_resource_remedy",
    problem="only a claim can choose among the 2 devices of a.io/drives",
    remedy=_OWN_RESOURCE,
)
def serial_among_drives_of_one_resource(rig):
    return _drive_gets_its_own_resource(rig, "S2")


@row(
    "kubevirt.examples._own_resource_remedy",
    problem="has the serial s3 (they have S1, S2)",
    remedy=_OWN_RESOURCE,
)
def serial_is_mistyped_among_drives_of_one_resource(rig):
    return _drive_gets_its_own_resource(rig, "S3")


@row(
    "kubevirt.examples._different_namespaces",
    problem="`retainFor` keeps a.io/s1 for red, a.io/s2 for blue",
    remedy="ask only for those of one namespace",
)
def vm_with_drives_of_two_namespaces(rig):
    _add_drives(rig, "S1", "S2")
    red = resource("a.io/s1", {"serial": "S1"}, retainFor="red")
    rig.configure(config(red, resource("a.io/s2", {"serial": "S2"}, retainFor="blue")))
    flags = ["--vm=a.io/s1", "--vm=a.io/s2"]
    return _example(rig, flags, lambda _: flags.pop())


@row(
    "kubevirt.examples._why_pending",
    problem="lacks 1 of a.io/gpu",
    remedy="it stays Pending until one has, unless you ask for less",
)
def vm_with_more_cards_than_the_node_has(rig):
    _one_gpu(rig)
    flags = ["--vm=a.io/gpu", "--vm=a.io/gpu"]
    return _example(rig, flags, lambda _: flags.pop())
