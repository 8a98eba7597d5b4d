{{- define "vfio.name" -}}
{{- if contains .Chart.Name .Release.Name }}{{ .Release.Name }}{{ else }}{{ printf "%s-%s" .Release.Name .Chart.Name | trunc 63 | trimSuffix "-" }}{{ end }}
{{- end }}

{{- define "vfio.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "vfio.metadata" -}}
name: {{ include "vfio.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "vfio.labels" . | nindent 2 }}
{{- end }}

{{/* Not empty when DRA is on. */}}
{{- define "vfio.dra" -}}
{{- if .Values.dra.keep }}on{{ end }}
{{- range .Values.resources }}{{ if eq (.api | default "") "dra" }}on{{ end }}{{ end }}
{{- end }}

{{- define "vfio.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Variables and not arguments, so that a command run by `kubectl exec` has them too. */}}
{{- define "vfio.env" -}}
- name: NODE_NAME
  valueFrom:
    fieldRef:
      fieldPath: spec.nodeName
{{- if .Values.resources }}
- name: VFIO_DP_CONFIG
  value: /etc/vfio-device-plugin/config.yaml
{{- end }}
- name: VFIO_DP_KUBELET_DIR
  value: {{ .Values.kubeletDir | quote }}
- name: VFIO_DP_HANDOFF_GUARD
  value: {{ .Values.handoffGuard | quote }}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "vfio.mounts" -}}
{{- if .Values.resources -}}
- name: config
  mountPath: /etc/vfio-device-plugin
  readOnly: true
{{ end -}}
- name: state
  mountPath: /var/lib/vfio-device-plugin
- name: device-plugins
  mountPath: {{ printf "%s/device-plugins" .Values.kubeletDir | quote }}
- name: pod-resources
  mountPath: {{ printf "%s/pod-resources" .Values.kubeletDir | quote }}
  readOnly: true
- name: dev-vfio
  mountPath: /dev/vfio
  readOnly: true
# Each subtree by itself: a read-only mount of all of /sys would leave the cgroups writable.
- name: cgroups
  mountPath: /sys/fs/cgroup
  readOnly: true
  recursiveReadOnly: IfPossible
{{- end }}

{{- define "vfio.hostPath" -}}
- name: {{ index . 0 }}
  hostPath:
    path: {{ index . 1 | quote }}
    type: {{ index . 2 }}
{{- end }}

{{- define "vfio.check" -}}
{{- if not (or .Values.resources .Values.serveAll) }}
{{- fail "Say which devices to serve: set `resources` (`vfio-device-plugin init --values` writes them), or `serveAll: true` for every VFIO-bound device." }}
{{- end }}
{{- if and .Values.resources .Values.serveAll }}
{{- fail "Set either `resources` or `serveAll`, not both." }}
{{- end }}
{{- if and .Values.prepare.enabled (not .Values.resources) }}
{{- fail "`prepare.enabled` needs `resources`, whose `prepare` keys say what to do." }}
{{- end }}
{{- range .Values.resources }}
{{- if and (eq (toString .handoffGuard) "true") (eq (toString $.Values.handoffGuard) "pods") }}
{{- fail (printf "%s has `handoffGuard: true`, but the chart's `handoffGuard: pods` drops the rights for that." .name) }}
{{- end }}
{{- end }}
{{- end }}
