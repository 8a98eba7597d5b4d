{{- $dra := include "vfio.dra" . }}
{{- $cluster := include "vfio.cluster" . }}
{{- if or $dra $cluster .Values.openshift.scc }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "vfio.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "vfio.clusterMetadata" (list $ (include "vfio.name" .)) | nindent 2 }}
rules:
  {{- if or $dra $cluster }}
  # To tell a namespace from a later one of its name.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  {{- end }}
  {{- if $dra }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, deviceclasses]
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
  {{- if $cluster }}
  - apiGroups: [vfio.local]
    resources: [vfionodes]
    verbs: [list, watch, create]
  - apiGroups: [vfio.local]
    resources: [vfionodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # To find the VM of a pod that waits, which gets the pod's Events too.
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstances]
    verbs: [list]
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
  {{- include "vfio.clusterMetadata" (list $ (include "vfio.name" .)) | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "vfio.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "vfio.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
