# In each test the node `bad` must alert, and `fine` must not.
rule_files: [../../deploy/helm/vfio-device-plugin/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{node="bad", job="vfio-device-plugin"}', values: 1 0x30}
      - {series: 'up{node="fine", job="vfio-device-plugin"}', values: 1x31}
    alert_rule_test:
      - alertname: VfioPluginDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, job: vfio-device-plugin, severity: critical}
            exp_annotations:
              summary: The plugin on bad does not answer, so no pod there can start with a device.
  - interval: 1m
    input_series:
      - {series: 'vfio_dp_registered{node="bad", resource="a.io/gpu"}', values: 1 0x30}
      - {series: 'vfio_dp_registered{node="fine", resource="a.io/gpu"}', values: 1x18 0 0 1x10}
    alert_rule_test:
      - alertname: VfioResourceNotRegistered
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, resource: a.io/gpu, severity: critical}
            exp_annotations:
              summary: Kubelet on bad is not listening to a.io/gpu.
  - interval: 1m
    input_series:
      - {series: 'vfio_dp_state_usable{node="bad"}', values: 1 0x30}
      - {series: 'vfio_dp_state_usable{node="fine"}', values: 1x31}
    alert_rule_test:
      - alertname: VfioStateUnusable
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, severity: critical}
            exp_annotations:
              summary: The state file on bad cannot be read or written, so new pods wait.
  - interval: 1m
    input_series:
      - {series: 'vfio_dp_config_accepted{node="bad"}', values: 1 0x30}
      - {series: 'vfio_dp_config_accepted{node="fine"}', values: 1x31}
    alert_rule_test:
      - alertname: VfioConfigRejected
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, severity: warning}
            exp_annotations:
              summary: The plugin on bad keeps an older configuration; its log says why.
  - interval: 1m
    input_series:
      - {series: 'vfio_dp_unhealthy_devices{node="bad", resource="a.io/gpu", cause="blocked"}', values: 0 1x30}
      - {series: 'vfio_dp_unhealthy_devices{node="fine", resource="a.io/gpu", cause="blocked"}', values: 0x31}
      - {series: 'vfio_dp_unhealthy_devices{node="fine", resource="a.io/gpu", cause="owned"}', values: 1x31}
    alert_rule_test:
      - alertname: VfioDeviceUnhealthy
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, resource: a.io/gpu, cause: blocked, severity: warning}
            exp_annotations:
              summary: a.io/gpu on bad has unhealthy devices (blocked).
  - interval: 1m
    input_series:
      - {series: 'vfio_dp_handoff_refusals_total{node="bad", resource="a.io/gpu"}', values: 0+2x30}
      - {series: 'vfio_dp_handoff_refusals_total{node="fine", resource="a.io/gpu"}', values: 0x17 1 2x12}
    alert_rule_test:
      - alertname: VfioHandoffStuck
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, resource: a.io/gpu, severity: warning}
            exp_annotations:
              summary: A pod on bad is still kept from a.io/gpu; `status` says by whom.
  - interval: 1m
    input_series:
      - {series: 'vfio_dp_missing_devices{node="bad", resource="a.io/gpu"}', values: 0 1x30}
      - {series: 'vfio_dp_missing_devices{node="fine", resource="a.io/gpu"}', values: 1 1 0x30}
      - {series: 'vfio_dp_prepare_pending{node="bad", state="failed"}', values: 0 1x30}
      - {series: 'vfio_dp_prepare_pending{node="fine", state="waiting"}', values: 0 1x30}
    alert_rule_test:
      - alertname: VfioDevicesMissing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, resource: a.io/gpu, severity: warning}
            exp_annotations:
              summary: a.io/gpu on bad has fewer devices than its `expect`.
      - alertname: VfioPrepareFails
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, state: failed, severity: warning}
            exp_annotations:
              summary: The devices of bad are not as declared; `doctor` says why.
  - interval: 1m
    input_series:
      - {series: 'vfio_dp_device_fault{node="bad", address="a", cause="fault", pod_namespace="team", pod_name="vm"}', values: 1x30}
      - {series: 'vfio_dp_unhealthy_devices{node="bad", resource="a.io/disk", cause="unknown-data"}', values: 1x30}
      - {series: 'vfio_dp_pcie_correctable_errors_total{node="bad", address="a"}', values: 0+50x30}
      - {series: 'vfio_dp_pcie_correctable_errors_total{node="fine", address="a"}', values: 9000+1x30}
      - {series: 'vfio_dp_device_info{node="bad", address="a", state="held"}', values: 1x30}
      - {series: 'vfio_dp_device_info{node="fine", address="a", state="owned"}', values: 1x30}
    alert_rule_test:
      - alertname: VfioDeviceFault
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, address: a, cause: fault, pod_namespace: team, pod_name: vm, severity: critical}
            exp_annotations:
              summary: a on bad has failed (fault) under pod team/vm.
      - alertname: VfioDataNeedsDecision
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, resource: a.io/disk, cause: unknown-data, severity: warning}
            exp_annotations:
              summary: a.io/disk on bad is withheld over the data on it (unknown-data); `retain` or `release` it.
      - alertname: VfioCorrectableErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, address: a, severity: warning}
            exp_annotations:
              summary: a on bad has a flood of correctable PCIe errors; check its seating.
      - alertname: VfioHeldByProcess
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, address: a, severity: warning}
            exp_annotations:
              summary: a on bad is held by something that is not its pod; `status` says by what.
  - interval: 1m
    input_series:
      - {series: 'vfio_dp_quarantine_start_time_seconds{node="bad", address="a"}', values: -300000x30}
      - {series: 'vfio_dp_quarantine_start_time_seconds{node="fine", address="a"}', values: 0x30}
      - {series: 'vfio_dp_devices{node="bad", resource="a.io/gpu"}', values: 2 2 stale}
      - {series: 'vfio_dp_devices{node="down", resource="a.io/gpu"}', values: 2 2 stale}
      - {series: 'vfio_dp_devices{node="fine", resource="a.io/gpu"}', values: 2x30}
      - {series: 'up{node="bad", job="vfio-device-plugin"}', values: 1x30}
      - {series: 'up{node="fine", job="vfio-device-plugin"}', values: 1x30}
      - {series: 'vfio_dp_devices{node="fine", resource="a.io/on-demand"}', values: 2 2 0x28}
      - {series: 'vfio_dp_on_demand_cards{node="fine", resource="a.io/on-demand"}', values: 1x30}
      - {series: 'vfio_dp_controller_model_stopped{pci_id="10de:26b9", pod="one"}', values: 1x30}
      - {series: 'vfio_dp_controller_model_stopped{pci_id="10de:26b9", pod="two"}', values: 1x30}
      - {series: 'up{job="vfio-device-plugin-controller"}', values: 1 1 0x28}
    alert_rule_test:
      - alertname: VfioCardChangesStopped
        eval_time: 20m
        exp_alerts:
          - exp_labels: {pci_id: "10de:26b9", severity: critical}
            exp_annotations:
              summary: Changes of cards of the model 10de:26b9 have failed, so the controller makes no more; `kubectl vfio doctor` has the remedy.
      - alertname: VfioControllerDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The controller does not answer or cannot write, so no card changes for a Pending pod; see its log.
      - alertname: VfioQuarantineIsOld
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, address: a, severity: info}
            exp_annotations:
              summary: a on bad has been quarantined for more than three days.
      - alertname: VfioPoolVanished
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, resource: a.io/gpu, severity: warning}
            exp_annotations:
              summary: a.io/gpu had devices on bad, and now has none there.
  - interval: 1m
    input_series:
      - {series: 'vfio_dp_device_info{resource="a.io/gpu", address="a", pod_namespace="team"}', values: _ 1x119 stale}
      - {series: 'vfio_dp_device_info{resource="a.io/gpu", address="b", pod_namespace="team"}', values: _ 1x59 stale}
    promql_expr_test:
      - expr: sum by (pod_namespace, resource) (sum_over_time(vfio_dp_device_info{pod_namespace!=""}[30d:1m])) / 60
        eval_time: 5h
        exp_samples: [{labels: '{pod_namespace="team", resource="a.io/gpu"}', value: 3}]
  - interval: 1m
    input_series:
      - {series: 'vfio_dp_card_unresponsive{node="bad", address="a"}', values: 1x30}
      - {series: 'vfio_dp_unhealthy_devices{node="bad", resource="a.io/gpu", cause="unresponsive"}', values: 2x30}
    alert_rule_test:
      - alertname: VfioCardUnresponsive
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, address: a, severity: critical}
            exp_annotations:
              summary: a on bad does not answer, so its devices are withheld; see `dmesg`.
      - {alertname: VfioDeviceUnhealthy, eval_time: 20m, exp_alerts: []}
  - interval: 1m
    input_series:
      - {series: 'vfio_dp_fabric_up{node="bad"}', values: 0x30}
      - {series: 'vfio_dp_fabric_up{node="fine"}', values: 1x30}
      - {series: 'vfio_dp_fabric_stuck_partitions{node="bad"}', values: 1x30}
      - {series: 'vfio_dp_fabric_stuck_partitions{node="fine"}', values: 0x30}
      - {series: 'vfio_dp_device_fault{node="bad", address="a", cause="nvlink", pod_namespace="team", pod_name="vm"}', values: 1x30}
    alert_rule_test:
      - alertname: VfioFabricManagerDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, severity: critical}
            exp_annotations:
              summary: Fabric Manager on bad cannot be asked, so no new pod gets its GPUs; `doctor` says why.
      - alertname: VfioPartitionStuck
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, severity: warning}
            exp_annotations:
              summary: An NVLink partition on bad cannot be deactivated, so pods wait for its GPUs; see Fabric Manager's log.
      - alertname: VfioPartitionWrong
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, address: a, cause: nvlink, pod_namespace: team, pod_name: vm, severity: critical}
            exp_annotations:
              summary: a of pod team/vm on bad has no NVLink partition of its own; `doctor` has the remedy.
      - {alertname: VfioDeviceNeedsAttention, eval_time: 20m, exp_alerts: []}
  - interval: 1m
    input_series:
      - series: >-
          vfio_dp_waiting_stranger{node="bad", address="a", retained_for="team-a", pod_namespace="team-b",
          pod_name="vm", also_keeps="2 of a.io/gpu"}
        values: 1x30
      - {series: 'vfio_dp_waiting_stranger{node="fine", address="a"}', values: _x19 1x10}
    alert_rule_test:
      - alertname: VfioStrangerAtDrive
        eval_time: 20m
        exp_alerts:
          - exp_labels:
              {node: bad, address: a, retained_for: team-a, pod_namespace: team-b, pod_name: vm,
               also_keeps: 2 of a.io/gpu, severity: warning}
            exp_annotations:
              summary: Pod team-b/vm on bad keeps a from team-a, and 2 of a.io/gpu from everybody; stop its VM.
