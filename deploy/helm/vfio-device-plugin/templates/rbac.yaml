{{- $dra := include "vfio.dra" . }}
{{- if or $dra .Values.openshift.scc }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "vfio.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "vfio.name" . }}
rules:
  {{- if $dra }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status]
    verbs: [patch]
  # From Kubernetes 1.36, writing a claim's status.devices needs this as well.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/driver]
    resourceNames: [vfio.local]
    verbs: ["associated-node:patch"]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  {{- end }}
  {{- with .Values.openshift.scc }}
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [{{ quote . }}]
    verbs: [use]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "vfio.name" . }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "vfio.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "vfio.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
