"""The file that `init` writes, and its imports from other plugins' configurations.

Begin with `plugins.draft`, which asks each source. The entries for a host's own devices come from
`deviceplugin.suggestions` instead.

- `today` has the names under which kubelet knows the devices now.
- `drafts` collects the imported resources.
- `plugins` imports from KubeVirt's own plugin.
- `nvidia` imports from NVIDIA's plugin.
- `sriov` imports from the SR-IOV plugin, whose file `sriovconfig` reads.
- `combining` joins the imported resources to those that are configured already.
- `modules` writes the GPUs' module IDs, which `smi` reads from the output of `nvidia-smi -q`.
- `entrylist` says which of a file's entries has a device on this node.
- `configfile` writes the text.
"""
