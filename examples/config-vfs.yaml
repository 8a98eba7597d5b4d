# Eight VFs of one port, made and bound by `prepare`; the first two stay with the host.
resources:
  - name: example.com/fast-nic
    selectors:
      - parent: ens1f0
        vfIndex: "2-7"
    prepare:
      vfs:
        ens1f0: 8
# As Helm values, this has the chart run `prepare`.
prepare:
  watch: true
