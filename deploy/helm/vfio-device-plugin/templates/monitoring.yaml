{{- if .Values.metrics.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "vfio.metadataWith" (list . "" .Values.metrics.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "vfio.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      {{- with .Values.metrics.podMonitor.interval }}
      interval: {{ quote . }}
      {{- end }}
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
        # The alerts know this name, whatever `nameOverride` says.
        - targetLabel: job
          replacement: {{ .Chart.Name }}
{{- if include "vfio.controller" . }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "vfio.controllerMetadata" (list . .Values.metrics.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "vfio.controllerSelector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      {{- with .Values.metrics.podMonitor.interval }}
      interval: {{ quote . }}
      {{- end }}
      relabelings:
        - targetLabel: job
          replacement: {{ .Chart.Name }}-controller
{{- end }}
{{- end }}
{{- if .Values.metrics.rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "vfio.metadataWith" (list . "" .Values.metrics.rules.labels) | nindent 2 }}
spec:
  {{- $group := index (.Files.Get "files/alerts.yaml" | fromYaml).groups 0 }}
  {{- $disabled := .Values.metrics.rules.disabled | default list }}
  {{- $kept := list }}
  {{- range $group.rules }}
  {{- if not (has .alert $disabled) }}
  {{- $labels := merge dict ($.Values.metrics.rules.alertLabels | default dict) .labels }}
  {{- $kept = append $kept (set . "labels" $labels) }}
  {{- end }}
  {{- end }}
  {{- dict "groups" (list (set $group "rules" $kept)) | toYaml | nindent 2 }}
{{- end }}
{{- if (.Values.metrics.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $labels := .Values.metrics.dashboard.labels | default (dict "grafana_dashboard" "1") }}
  {{- include "vfio.metadataWith" (list . "-dashboard" $labels) | nindent 2 }}
data:
  vfio-device-plugin.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
