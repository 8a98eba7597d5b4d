cluster:
  enabled: true
prepare:
  watch: true

resources:
  - name: home.local/gpu
    selectors:
      - id: "10de:2504"
        path: "pci0000:00/01.0/00.0"
    unit: function
    prepare:
      allowBootDisplay: ["0000:01:00.0"]
  - name: home.local/gpu-audio
    selectors:
      - id: "10de:228e"
        path: "pci0000:00/01.0/00.1"
    unit: function
    prepare: true

  - name: home.local/nas
    selectors:
      - id: "1b21:1166"
        path: "pci0000:00/03.0/00.0"
    prepare: true
    retainFor: default
    nodes: [box]

  - name: home.local/zigbee
    selectors:
      - usbId: "10c4:ea60"
        serial: "9a1c7e52"
