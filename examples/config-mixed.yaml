resources:
  # Four GPUs on a board whose fabric allows these sets.
  - name: nvidia.com/H100
    nodes: ["gpu-*"]
    selectors:
      - id: "10de:2330"
    partitions:
      - ["0000:18:00.0", "0000:2a:00.0"]
      - ["0000:3a:00.0", "0000:5d:00.0"]
      - ["0000:18:00.0", "0000:2a:00.0", "0000:3a:00.0", "0000:5d:00.0"]
  # One particular drive; `id` keeps out another model that turns up at that address.
  - name: example.com/nas-disk
    selectors:
      - address: "0000:82:00.0"
        id: "144d:a808"
    prepare: true
  - name: nvidia.com/GRID_T4-2Q
    selectors:
      - mdevType: GRID T4-2Q
  - name: nvidia.com/L40S-profile
    selectors:
      - vgpuType: 1150
# As Helm values, this has the chart run `prepare`.
prepare:
  watch: true
