{{- if (.Values.networkPolicy).enabled }}
{{- $policies := list (list (include "vfio.metadata" .) (include "vfio.selector" .)) }}
{{- if include "vfio.controller" . }}
{{- $policies = append $policies (list (include "vfio.controllerMetadata" (list . dict)) (include "vfio.controllerSelector" .)) }}
{{- end }}
{{- range $policies }}
---
# Kubelet's probes come from the node itself, which no policy shuts out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- index . 0 | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- index . 1 | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: metrics
          protocol: TCP
      {{- with $.Values.networkPolicy.from }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}
