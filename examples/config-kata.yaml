# For Kata's cold plug, which takes the device before any container starts.
resources:
  - name: nvidia.com/pgpu
    selectors:
      - vendor: "10de"
        class: "0302"
    cdi: true
    interface: cdev
    handoffGuard: false
