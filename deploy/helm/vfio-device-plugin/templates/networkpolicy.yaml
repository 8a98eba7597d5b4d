{{- if (.Values.networkPolicy).enabled }}
# Kubelet's probes come from the node itself, which no policy shuts out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "vfio.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "vfio.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: metrics
          protocol: TCP
      {{- with .Values.networkPolicy.from }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
