{{- if include "vfio.cluster" . }}
{{- $name := include "vfio.name" . }}
# A template, since Helm installs what is in crds/ only once, and never on an upgrade.
{{- $definition := .Files.Get "files/vfionodes.yaml" | fromYaml }}
{{- $_ := set $definition.metadata "labels" (include "vfio.labels" (list . dict) | fromYaml) }}
{{ toYaml $definition }}
---
# RBAC cannot keep a node to its own object, nor keep it from asking for quarantines.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "vfio.clusterMetadata" (list $ (print $name "-own-node")) | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [vfio.local]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [vfionodes, vfionodes/status]
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [events]
  matchConditions:
    - name: written-by-the-plugin
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'
  variables:
    - name: node
      expression: "request.resource.resource == 'events' ? dyn(object).?source.?host.orValue('') : object.metadata.name"
  validations:
    - expression: variables.node in {{ include "vfio.ownNode" . }}
      message: the plugin may write only about its own node
    - expression: request.operation != 'CREATE' || !dyn(object).?spec.?quarantine.hasValue()
      message: the plugin creates its VFIONode with an empty spec
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "vfio.clusterMetadata" (list $ (print $name "-own-node")) | nindent 2 }}
spec:
  policyName: {{ $name }}-own-node
  validationActions: [Deny]
{{- range $role, $verbs := dict "viewer" "get, list" "operator" "get, list, patch" }}
---
# For the people who use `kubectl vfio`. Nobody is bound to it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "vfio.clusterMetadata" (list $ (print $name "-" $role)) | nindent 2 }}
rules:
  - apiGroups: [vfio.local]
    resources: [vfionodes]
    verbs: [{{ $verbs }}]
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, resourceclaimtemplates]
    verbs: [get]
  - apiGroups: [kubevirt.io, hco.kubevirt.io]
    resources: [kubevirts, hyperconvergeds, virtualmachines, virtualmachineinstances]
    verbs: [get, list]
{{- end }}
{{- end }}
