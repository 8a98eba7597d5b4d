"""The work of `init`: a configuration from a host's devices, or from another plugin's.

Begin with `plugins.draft`, which chooses the sources.

- `drafts` has the configuration in the making, and writes its text.
- `plugins` imports from KubeVirt's own plugin and from NVIDIA's.
- `sriov` imports from the SR-IOV plugin, whose file `sriovconfig` reads.
"""
