"""What KubeVirt must be told of our resources, and whether it has been.

Begin with the two values that all else works on: `permits` has KubeVirt's settings, and `supply`
has our resources and their devices, from one node or from all nodes' reports.

- `reader` reads the settings from a KubeVirt or HyperConverged resource.
- `checks` finds what is wrong with the settings.
- `patching` makes the patch, and `patchnotes` says what to know before applying it.
- `harm` finds the VMs that a patch would stop.
- `calls` lists those VMs and applies the patch, and `instancetypes` reads the devices that a VM has
  outside its own spec. Nothing else here talks to the API server.
- `mdevtypes` spells the types of mediated devices as KubeVirt does.
- `examples` works out what an example VM or pod asks for, and `manifests` writes it.
"""
