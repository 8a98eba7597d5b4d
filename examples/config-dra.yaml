resources:
  - name: nvidia.com/A10
    selectors:
      - id: "10de:2236"
    api: dra
