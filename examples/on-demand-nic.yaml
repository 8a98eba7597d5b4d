# One NIC, as four VFs or as a whole, whichever a pod asks for. See docs/on-demand.md.
cluster: {enabled: true}
prepare: {watch: true}
resources:
  - name: example.com/vf
    selectors: [{parent: "0000:02:00.0"}]
    prepare: {onDemand: true, vfs: {"0000:02:00.0": 4}}
  - name: example.com/nic
    selectors: [{address: "0000:02:00.0", id: "8086:10c9"}]
    prepare: {onDemand: true}
