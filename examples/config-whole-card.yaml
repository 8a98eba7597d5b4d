# A GPU and its audio function, for a VM that wants to see both.
resources:
  - name: nvidia.com/A10
    selectors:
      - id: "10de:2236"
    unit: function
  - name: nvidia.com/A10-audio
    selectors:
      - id: "10de:1aef"
    unit: function
