{{- include "vfio.check" . }}
{{- $fullGuard := eq (toString .Values.handoffGuard) "true" }}
{{- $dra := include "vfio.dra" . }}
{{- $cluster := include "vfio.cluster" . }}
{{- $prepares := or .Values.prepare.enabled .Values.prepare.watch }}
{{- $fabricDirs := include "vfio.fabricDirs" . | splitList " " | compact }}
{{- $driverDir := printf "%s/plugins/vfio.local" .Values.kubeletDir }}
{{- $registryDir := printf "%s/plugins_registry" .Values.kubeletDir }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "vfio.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "vfio.selector" . | nindent 6 }}
  updateStrategy:
    {{- if eq ((.Values.updateStrategy).type | default "") "OnDelete" }}
    type: OnDelete
    {{- else }}
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: {{ ((.Values.updateStrategy).rollingUpdate).maxUnavailable | default "10%" }}
    {{- end }}
  template:
    metadata:
      labels:
        {{- $ours := empty $cluster | ternary dict (dict "vfio.local/reports" "true") }}
        {{- include "vfio.labels" (list . (merge $ours (.Values.podLabels | default dict))) | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      priorityClassName: {{ .Values.priorityClassName | quote }}
      {{- /*
      The API server copies each of these two into the other. One that Helm had not set would bring
      back a deleted account after an upgrade or a rollback, and no pod could be made.
      */}}
      {{- $account := empty (or $dra $cluster .Values.openshift.scc) | ternary "default" (include "vfio.name" .) }}
      serviceAccountName: {{ quote $account }}
      serviceAccount: {{ quote $account }}
      # That would give the privileged container a token too.
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- if or $fullGuard $prepares }}
      hostPID: true
      {{- end }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with index $.Values $key }}
      {{ $key }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- if and $prepares (not .Values.prepare.watch) }}
      initContainers:
        {{- include "vfio.prepare" . | nindent 8 }}
      {{- end }}
      containers:
        - name: plugin
          {{- include "vfio.image" . | nindent 10 }}
          args:
            - serve
            - --metrics-address=:{{ .Values.metrics.port }}
            - --rescan-interval={{ .Values.rescanInterval }}
            - --log-format={{ .Values.logFormat }}
            {{- if $cluster }}
            - --cluster
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "vfio.env" . | nindent 12 }}
            {{- if $fabricDirs }}
            - name: VFIO_DP_FABRIC_ROOT
              value: /fabric
            {{- end }}
            {{- if $cluster }}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- if not .Values.serveAll }}
            - name: CONFIG_MAP
              value: {{ include "vfio.name" . | quote }}
            {{- end }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: {{ .Values.metrics.port }}
          {{- include "vfio.probes" . | nindent 10 }}
          securityContext:
            runAsUser: 0 # kubelet's directories are root's
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            capabilities:
              drop: [ALL]
              {{- if $fullGuard }}
              add: [SYS_PTRACE, DAC_READ_SEARCH]
            appArmorProfile:
              type: Unconfined
              {{- end }}
            {{- with .Values.seLinuxOptions }}
            seLinuxOptions:
              {{- toYaml . | nindent 14 }}
            {{- end }}
          resources:
            {{- toYaml .Values.containerResources | nindent 12 }}
          volumeMounts:
            {{- include "vfio.mounts" . | nindent 12 }}
            # The pod's own /sys has the devices, but not the names of the node's interfaces.
            - name: sys-devices
              mountPath: /sys/devices
              readOnly: true
            - name: cdi
              mountPath: /var/run/cdi
            - name: device-info
              mountPath: /var/run/k8s.cni.cncf.io/devinfo/dp
            {{- range $index, $dir := $fabricDirs }}
            # Not at its own path, where it could hide the image's libraries.
            - name: fabric-{{ $index }}
              mountPath: {{ print "/fabric" $dir | quote }}
              readOnly: true
            {{- end }}
            {{- if or $dra $cluster }}
            - name: kube-api-access
              mountPath: /var/run/secrets/kubernetes.io/serviceaccount
              readOnly: true
            {{- end }}
            {{- if $dra }}
            - name: dra-driver
              mountPath: {{ quote $driverDir }}
            - name: plugins-registry
              mountPath: {{ quote $registryDir }}
            {{- end }}
        {{- if .Values.prepare.watch }}
        {{- include "vfio.prepare" . | nindent 8 }}
        {{- end }}
      volumes:
        {{- if not .Values.serveAll }}
        - name: config
          configMap:
            name: {{ include "vfio.name" . }}
        {{- end }}
        {{- if or $dra $cluster }}
        - name: kube-api-access
          projected:
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 3607}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: ca.crt}]
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
        {{- end }}
        {{- $volumes := list
          (list "state" .Values.stateDir "DirectoryOrCreate")
          (list "run" "/var/run/vfio-device-plugin" "DirectoryOrCreate")
          (list "device-plugins" .Values.devicePluginDir "Directory")
          (list "pod-resources" (printf "%s/pod-resources" .Values.kubeletDir) "Directory")
          (list "dev-vfio" "/dev/vfio" "DirectoryOrCreate")
          (list "cgroups" "/sys/fs/cgroup" "Directory")
          (list "sys-devices" "/sys/devices" "Directory")
          (list "cdi" "/var/run/cdi" "DirectoryOrCreate")
          (list "device-info" "/var/run/k8s.cni.cncf.io/devinfo/dp" "DirectoryOrCreate") }}
        {{- if $dra }}
        {{- $volumes = append $volumes (list "dra-driver" $driverDir "DirectoryOrCreate") }}
        {{- $volumes = append $volumes (list "plugins-registry" $registryDir "Directory") }}
        {{- end }}
        {{- if $prepares }}
        {{- $volumes = append $volumes (list "sys" "/sys" "Directory") }}
        {{- $volumes = append $volumes (list "modules" .Values.prepare.modulesDir "Directory") }}
        {{- end }}
        {{- range $index, $dir := $fabricDirs }}
        {{- $volumes = append $volumes (list (print "fabric-" $index) $dir "DirectoryOrCreate") }}
        {{- end }}
        {{- range $volumes }}
        {{- include "vfio.hostPath" . | nindent 8 }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
