groups:
  - name: vfio-device-plugin
    rules:
      - alert: VfioPluginDown
        expr: up{job="vfio-device-plugin"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The plugin on {{ $labels.node }} does not answer, so no pod there can start with a device."
      - alert: VfioResourceNotRegistered
        expr: vfio_dp_registered == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "Kubelet on {{ $labels.node }} is not listening to {{ $labels.resource }}."
      - alert: VfioStateUnusable
        expr: vfio_dp_state_usable == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The state file on {{ $labels.node }} cannot be read or written, so new pods wait."
      - alert: VfioConfigRejected
        expr: vfio_dp_config_accepted == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The plugin on {{ $labels.node }} keeps an older configuration; its log says why."
      - alert: VfioDeviceUnhealthy
        # These causes are somebody's intention.
        expr: vfio_dp_unhealthy_devices{cause!~"owned|held|quarantined|draining"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.resource }} on {{ $labels.node }} has unhealthy devices ({{ $labels.cause }})."
      - alert: VfioHandoffStuck
        expr: increase(vfio_dp_handoff_refusals_total[3m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A pod on {{ $labels.node }} is still kept from {{ $labels.resource }}; `status` says by whom."
      - alert: VfioPrepareFails
        expr: vfio_dp_prepare_pending{state="failed"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The devices of {{ $labels.node }} are not as declared; `doctor` says why."
      - alert: VfioDevicesMissing
        expr: vfio_dp_missing_devices > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.resource }} on {{ $labels.node }} has fewer devices than its `expect`."
