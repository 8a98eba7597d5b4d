{{- if not .Values.serveAll }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "vfio.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- toYaml (dict "resources" (.Values.resources | default list)) | nindent 4 }}
{{- end }}
