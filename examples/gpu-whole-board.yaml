cluster:
  enabled: true
prepare:
  watch: true

resources:
  - name: nvidia.com/H100
    selectors: [{id: "10de:2330"}]
    expect: 8
    prepare: true
  - name: nvidia.com/NVSwitch
    selectors: [{id: "10de:22a3"}]
    unit: function
    expect: 4
    prepare: true
  - name: nvidia.com/CX7
    selectors: [{id: "15b3:1021"}]
    prepare: true
