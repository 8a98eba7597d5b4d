# Helm values for one kind of GPU. deploy/daemonset.yaml is rendered from these.
resources:
  - name: nvidia.com/A10
    selectors:
      - id: "10de:2236"
