"""The file that `init` writes, and its imports from other plugins' configurations.

Begin with `plugins.draft`, which asks each source. The entries for a host's own devices come from
`deviceplugin.suggestions` instead.

- `drafts` collects the imported resources.
- `plugins` imports from KubeVirt's own plugin and from NVIDIA's.
- `sriov` imports from the SR-IOV plugin, whose file `sriovconfig` reads.
- `configfile` writes the text, and keeps the resources that are configured already.
"""
