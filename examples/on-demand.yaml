# Every L40S, as vGPUs of either size or as a whole card. See docs/on-demand.md.
cluster: {enabled: true}
prepare: {watch: true}
resources:
  - name: nvidia.com/L40S-12Q
    selectors: [{vgpuType: NVIDIA L40S-12Q}]
    prepare: {onDemand: true, create: {cards: [{id: "10de:26b9"}]}}
  - name: nvidia.com/L40S-24Q
    selectors: [{vgpuType: NVIDIA L40S-24Q}]
    prepare: {onDemand: true, create: {cards: [{id: "10de:26b9"}]}}
  - name: nvidia.com/L40S
    selectors: [{id: "10de:26b9"}]
    prepare: {onDemand: true}
