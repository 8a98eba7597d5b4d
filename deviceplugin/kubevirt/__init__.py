"""What KubeVirt must be told of our resources, and whether it has been.

Begin with `permits`, which has KubeVirt's settings and makes the patch for them.

- `reader` reads the settings from a KubeVirt or HyperConverged resource.
- `checks` finds what is wrong with the settings, and says what the patch will bring about.
- `mdevtypes` spells the types of mediated devices as KubeVirt does.
- `manifests` makes an example VM or pod.
"""
