{{/*
`helm upgrade --reuse-values` lacks the defaults that are newer than the installed chart. So a newer
value is read in a way that takes its absence, as in (.Values.cluster).enabled.
*/}}

{{- define "vfio.appName" -}}
{{- .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "vfio.name" -}}
{{- $app := include "vfio.appName" . }}
{{- $joined := contains $app .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $app) }}
{{- .Values.fullnameOverride | default $joined | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* A DaemonSet's selector cannot change, so nothing may be added here. */}}
{{- define "vfio.selector" -}}
app.kubernetes.io/name: {{ include "vfio.appName" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root and an object's own labels, which win over the common ones but not the selector's. */}}
{{- define "vfio.labels" -}}
{{- $root := index . 0 }}
{{- $selector := include "vfio.selector" $root | fromYaml }}
{{- merge $selector (index . 1 | default dict) ($root.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{/* Takes the root, a suffix for the name, and the object's own labels. */}}
{{- define "vfio.metadataWith" -}}
{{- $root := index . 0 -}}
name: {{ print (include "vfio.name" $root) (index . 1) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "vfio.labels" (list $root (index . 2)) | nindent 2 }}
{{- end }}

{{- define "vfio.metadata" -}}
{{- include "vfio.metadataWith" (list . "" dict) }}
{{- end }}

{{/* For an object that has no namespace. Takes the root and its name. */}}
{{- define "vfio.clusterMetadata" -}}
name: {{ index . 1 | quote }}
labels:
  {{- include "vfio.labels" (list (index . 0) dict) | nindent 2 }}
{{- end }}

{{/* Not empty when DRA is on. */}}
{{- define "vfio.dra" -}}
{{- if .Values.dra.keep }}on{{ end }}
{{- range .Values.resources }}{{ if eq (.api | default "") "dra" }}on{{ end }}{{ end }}
{{- end }}

{{/* Likewise. */}}
{{- define "vfio.cluster" -}}
{{- if (.Values.cluster).enabled }}on{{ end }}
{{- end }}

{{/* Likewise. A resource has `onDemand`, and nobody has turned the controller off. */}}
{{- define "vfio.controller" -}}
{{- if ne (toString (.Values.controller).enabled) "false" }}
{{- range .Values.resources }}{{ if and (kindIs "map" .prepare) .prepare.onDemand }}on{{ end }}{{ end }}
{{- end }}
{{- end }}

{{- define "vfio.controllerName" -}}
{{- include "vfio.name" . | trunc 52 | trimSuffix "-" }}-controller
{{- end }}

{{/* Another app's name, or the DaemonSet would take the controller's pod for one of its own. */}}
{{- define "vfio.controllerSelector" -}}
app.kubernetes.io/name: {{ print (include "vfio.appName" . | trunc 52) "-controller" | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* These two take the root and an object's own labels. */}}
{{- define "vfio.controllerLabels" -}}
{{- merge (include "vfio.controllerSelector" (index . 0) | fromYaml) (include "vfio.labels" . | fromYaml) | toYaml }}
{{- end }}

{{- define "vfio.controllerMetadata" -}}
name: {{ include "vfio.controllerName" (index . 0) | quote }}
namespace: {{ (index . 0).Release.Namespace | quote }}
labels:
  {{- include "vfio.controllerLabels" . | nindent 2 }}
{{- end }}

{{/* Takes a resource's name, and gives the first part of the names of its DeviceClasses. */}}
{{- define "vfio.classStem" -}}
{{- regexReplaceAll "[^a-z0-9]+" (lower .) "-" | trunc -200 | trimAll "-" }}
{{- end }}

{{/* The node's folders that have Fabric Manager's socket and library, with spaces between them. */}}
{{- define "vfio.fabricDirs" -}}
{{- $fabrics := ternary (list dict) list ((.Values.fabric).keep | default false) }}
{{- range .Values.resources }}
{{- if kindIs "map" .fabric }}{{ $fabrics = append $fabrics .fabric }}
{{- else if .fabric }}{{ $fabrics = append $fabrics dict }}{{ end }}
{{- end }}
{{- $dirs := list }}
{{- range $fabrics }}
{{- $dirs = append $dirs (dir (.socket | default "/run/nvidia-fabricmanager/socket")) }}
{{- $dirs = append $dirs (dir (.library | default "/usr/lib/x86_64-linux-gnu/libnvfm.so")) }}
{{- end }}
{{- $dirs | uniq | sortAlpha | join " " }}
{{- end }}

{{/* The node that a request of our service account comes from, in CEL. */}}
{{- define "vfio.ownNode" -}}
request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
{{- end }}

{{- define "vfio.image" -}}
{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) -}}
image: {{ list $image .Values.image.digest | compact | join "@" | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Variables and not arguments, so that a command run by `kubectl exec` has them too. */}}
{{- define "vfio.env" -}}
- name: NODE_NAME
  valueFrom:
    fieldRef:
      fieldPath: spec.nodeName
{{- if not .Values.serveAll }}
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
{{- if not .Values.serveAll -}}
- name: config
  mountPath: /etc/vfio-device-plugin
  readOnly: true
{{ end -}}
- name: state
  mountPath: /var/lib/vfio-device-plugin
- name: run
  mountPath: /var/run/vfio-device-plugin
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
{{- with .Values.extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "vfio.prepare" -}}
- name: prepare
  {{- include "vfio.image" . | nindent 2 }}
  args:
    - prepare
    {{- if .Values.prepare.watch }}
    - --watch
    - --rescan-interval={{ .Values.rescanInterval }}
    - --log-format={{ .Values.logFormat }}
    {{- else }}
    # A device that it must refuse is not to keep `serve` from the others.
    - --exit-zero
    {{- end }}
    {{- if .Values.prepare.restore }}
    - --restore
    {{- end }}
  env:
    {{- include "vfio.env" . | nindent 4 }}
  securityContext:
    privileged: true
    readOnlyRootFilesystem: true
  resources:
    {{- toYaml .Values.containerResources | nindent 4 }}
  volumeMounts:
    {{- include "vfio.mounts" . | nindent 4 }}
    # The pod's own /sys can be read-only even in a privileged container.
    - name: sys
      mountPath: /sys
    - name: modules
      mountPath: /lib/modules
      readOnly: true
    - name: cdi
      mountPath: /var/run/cdi
      readOnly: true
{{- end }}

{{- define "vfio.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 90
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 20
  timeoutSeconds: 10
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}

{{- define "vfio.hostPath" -}}
- name: {{ index . 0 }}
  hostPath:
    path: {{ index . 1 | quote }}
    type: {{ index . 2 }}
{{- end }}

{{- define "vfio.check" -}}
{{- /*
With no resources, `cluster.enabled` lets `kubectl vfio init` look at the nodes, and `restore` gives
the last device back.
*/}}
{{- if not (or .Values.resources .Values.serveAll .Values.prepare.restore (include "vfio.cluster" .)) }}
{{- fail "Say which devices to serve: set `resources`, or `serveAll: true` for every VFIO-bound device. To choose them later with `kubectl vfio init`, set `cluster.enabled: true`." }}
{{- end }}
{{- if and .Values.resources .Values.serveAll }}
{{- fail "Set either `resources` or `serveAll`, not both." }}
{{- end }}
{{- $prepares := or .Values.prepare.enabled .Values.prepare.watch }}
{{- if and $prepares .Values.serveAll }}
{{- fail "`prepare` needs `resources`, whose `prepare` keys say what to do." }}
{{- end }}
{{- if and .Values.prepare.restore (not $prepares) }}
{{- fail "`prepare.restore` needs `prepare.watch` or `prepare.enabled`." }}
{{- end }}
{{- if not (has (toString (((.Values.updateStrategy).rollingUpdate).maxSurge | default 0)) (list "0" "0%")) }}
{{- fail "`updateStrategy.rollingUpdate.maxSurge` must be 0: when an old plugin leaves after the new one has registered, kubelet drops the new one." }}
{{- end }}
{{- if and (include "vfio.controller" .) (not (and (include "vfio.cluster" .) (or .Values.prepare.watch .Values.prepare.external))) }}
{{- fail "`onDemand` needs `cluster.enabled: true` and `prepare.watch: true`. To assign cards only by hand, set `controller.enabled: false`." }}
{{- end }}
{{- range .Values.resources }}
{{- if and .nodeSelector (not (include "vfio.cluster" $)) }}
{{- fail (printf "%s has a `nodeSelector`, which needs `cluster.enabled: true`." .name) }}
{{- end }}
{{- $resource := . }}
{{- range .selectors }}
{{- if and (or .usbId .usbPort) (eq ($resource.api | default "") "dra") }}
{{- fail (printf "%s has `api: dra`, but KubeVirt takes no USB device by a claim." $resource.name) }}
{{- end }}
{{- end }}
{{- $declares := and (hasKey . "prepare") (ne (toString .prepare) "false") }}
{{- if and $declares (not (or $prepares $.Values.prepare.external)) }}
{{- fail (printf "%s has `prepare`, but nothing would run it: set `prepare.watch: true`, or `prepare.external: true` if the nodes run it themselves." .name) }}
{{- end }}
{{- if and (eq (toString .reclaimPolicy) "erase") (not (or $.Values.prepare.watch $.Values.prepare.external)) }}
{{- fail (printf "%s has `reclaimPolicy: erase`, which needs `prepare.watch: true`." .name) }}
{{- end }}
{{- if and .nodeSelector $declares $.Values.prepare.enabled (not $.Values.prepare.watch) }}
{{- fail (printf "%s has a `nodeSelector` and `prepare`, which needs `prepare.watch: true`: an init container cannot know the node's labels." .name) }}
{{- end }}
{{- if and (eq (toString .handoffGuard) "true") (eq (toString $.Values.handoffGuard) "pods") }}
{{- fail (printf "%s has `handoffGuard: true`, but the chart's `handoffGuard: pods` drops the rights for that." .name) }}
{{- end }}
{{- end }}
{{- end }}
