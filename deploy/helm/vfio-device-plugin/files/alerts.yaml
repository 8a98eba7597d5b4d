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
        # These causes are somebody's intention, or have an alert of their own.
        expr: vfio_dp_unhealthy_devices{cause!~"owned|held|quarantined|draining|erasing|unknown-data|failed-erase|fault|gone|unresponsive"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.resource }} on {{ $labels.node }} has unhealthy devices ({{ $labels.cause }})."
      - alert: VfioDataNeedsDecision
        # A device is Unhealthy for one cause alone, so the second line finds what another hides.
        expr: >-
          vfio_dp_unhealthy_devices{cause=~"unknown-data|failed-erase"} > 0
          or count without (address, pod_namespace, pod_name) (vfio_dp_device_fault{cause=~"unknown-data|failed-erase"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.resource \"A drive\" }} on {{ $labels.node }} is withheld over the data on it ({{ $labels.cause }}); `retain` or `release` it."
      - alert: VfioStrangerAtDrive
        expr: vfio_dp_waiting_stranger
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Pod {{ $labels.pod_namespace }}/{{ $labels.pod_name }} on {{ $labels.node }} keeps {{ $labels.address }} from {{ $labels.retained_for }}{{ if $labels.also_keeps }}, and {{ $labels.also_keeps }} from everybody{{ end }}; stop its VM."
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
      - alert: VfioCardChangesStopped
        expr: max by (pci_id) (vfio_dp_controller_model_stopped)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Changes of cards of the model {{ $labels.pci_id }} have failed, so the controller makes no more; `kubectl vfio doctor` has the remedy."
      - alert: VfioControllerDown
        expr: max(up{job="vfio-device-plugin-controller"}) == 0 or max(increase(vfio_dp_controller_failed_writes_total[2m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The controller does not answer or cannot write, so no card changes for a Pending pod; see its log."
      - alert: VfioDevicesMissing
        expr: vfio_dp_missing_devices > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.resource }} on {{ $labels.node }} has fewer devices than its `expect`."
      - alert: VfioDeviceFault
        # A device that is gone is lost to its pod too, and one alert will do for that.
        expr: vfio_dp_device_fault{cause=~"fault|gone"} or on (node, address) vfio_dp_device_fault{cause="lost"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.address }} on {{ $labels.node }} has failed ({{ $labels.cause }}){{ if $labels.pod_name }} under pod {{ $labels.pod_namespace }}/{{ $labels.pod_name }}{{ end }}."
      - alert: VfioDeviceNeedsAttention
        # Any other fault that `doctor` finds of a device, unless an alert above tells of its cause.
        expr: >-
          vfio_dp_device_fault{cause!~"fault|gone|lost|unresponsive|nvlink|unknown-data|failed-erase|stranger"}
          unless on (node, resource, cause) vfio_dp_unhealthy_devices > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.address }} on {{ $labels.node }} has a fault ({{ $labels.cause }}); `doctor` has the remedy."
      - alert: VfioCardUnresponsive
        expr: vfio_dp_card_unresponsive
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.address }} on {{ $labels.node }} does not answer, so its devices are withheld; see `dmesg`."
      - alert: VfioFabricManagerDown
        expr: vfio_dp_fabric_up == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "Fabric Manager on {{ $labels.node }} cannot be asked, so no new pod gets its GPUs; `doctor` says why."
      - alert: VfioPartitionStuck
        expr: vfio_dp_fabric_stuck_partitions > 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "An NVLink partition on {{ $labels.node }} cannot be deactivated, so pods wait for its GPUs; see Fabric Manager's log."
      - alert: VfioPartitionWrong
        expr: vfio_dp_device_fault{cause="nvlink"}
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.address }} of pod {{ $labels.pod_namespace }}/{{ $labels.pod_name }} on {{ $labels.node }} has no NVLink partition of its own; `doctor` has the remedy."
      - alert: VfioQuarantineIsOld
        expr: time() - vfio_dp_quarantine_start_time_seconds > 3 * 86400
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.address }} on {{ $labels.node }} has been quarantined for more than three days."
      - alert: VfioCorrectableErrors
        expr: increase(vfio_dp_pcie_correctable_errors_total[10m]) > 100
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.address }} on {{ $labels.node }} has a flood of correctable PCIe errors; check its seating."
      - alert: VfioHeldByProcess
        expr: max by (node, address) (vfio_dp_device_info{state="held"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.address }} on {{ $labels.node }} is held by something that is not its pod; `status` says by what."
      - alert: VfioPoolVanished
        # A resource with `onDemand` is meant to come and go, for as long as it has cards.
        expr: >-
          (sum by (node, resource) (max_over_time(vfio_dp_devices[6h])) > 0
          unless sum by (node, resource) (vfio_dp_devices) > 0)
          and on (node) up{job="vfio-device-plugin"} == 1
          unless on (node, resource) vfio_dp_on_demand_cards > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.resource }} had devices on {{ $labels.node }}, and now has none there."
