cluster:
  enabled: true
prepare:
  watch: true

resources:
  - name: nvidia.com/H100
    selectors: [{id: "10de:2330"}]
    expect: 8
    prepare: true
    fabric:
      modules:
        "0000:11:00.0": 2
        "0000:12:00.0": 4
        "0000:13:00.0": 1
        "0000:14:00.0": 3
        "0000:15:00.0": 7
        "0000:16:00.0": 5
        "0000:17:00.0": 6
        "0000:18:00.0": 8
  - name: nvidia.com/CX7
    selectors: [{id: "15b3:1021"}]
    prepare: true
