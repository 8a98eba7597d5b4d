{{- if include "vfio.cluster" . }}
{{- $name := include "vfio.name" . }}
# A template, since Helm installs what is in crds/ only once, and never on an upgrade.
{{- $definition := .Files.Get "files/vfionodes.yaml" | fromYaml }}
{{- $_ := set $definition.metadata "labels" (include "vfio.labels" (list . dict) | fromYaml) }}
{{ toYaml $definition }}
---
# RBAC cannot keep a node to its own object, nor keep it from making requests.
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
    - expression: >-
        request.operation != 'CREATE' ||
        ['quarantine', 'retention', 'erase', 'assign', 'diff', 'init', 'history'].all(kind, !dyn(object).?spec[?kind].hasValue())
      message: the plugin creates its VFIONode with an empty spec
---
# Nor can it hold a request to its author, or tell one kind of request from another.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "vfio.clusterMetadata" (list $ (print $name "-requests")) | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [vfio.local]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [vfionodes]
  variables:
    {{- range list "quarantine" "retention" "erase" "assign" }}
    - name: {{ . }}
      expression: >-
        !dyn(object).?spec.?{{ . }}.hasValue() ? [] : dyn(object).spec.{{ . }}.filter(device,
        oldObject == null || !dyn(oldObject).?spec.?{{ . }}[?device].hasValue() ||
        dyn(oldObject).spec.{{ . }}[device] != dyn(object).spec.{{ . }}[device]
        ).map(device, dyn(object).spec.{{ . }}[device])
    {{- end }}
  validations:
    - expression: >-
        (variables.quarantine + variables.retention + variables.erase + variables.assign).all(
        each, !has(each.by) || each.by == request.userInfo.username)
      message: a request's `by` has to name whoever makes it
      reason: Forbidden
    - expression: >-
        size(variables.retention) == 0 || authorizer.group('vfio.local').resource('vfionodes')
        .name(object.metadata.name).check('handover').allowed()
      message: to hand a drive's data over, or to forget its record, takes the verb `handover` on vfionodes
      reason: Forbidden
    - expression: >-
        size(variables.erase) == 0 || authorizer.group('vfio.local').resource('vfionodes')
        .name(object.metadata.name).check('erase').allowed()
      message: to erase a drive takes the verb `erase` on vfionodes
      reason: Forbidden
    - expression: >-
        size(variables.assign) == 0 || authorizer.group('vfio.local').resource('vfionodes')
        .name(object.metadata.name).check('assign').allowed()
      message: to assign or to try a card takes the verb `assign` on vfionodes
      reason: Forbidden
{{- range list "own-node" "requests" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "vfio.clusterMetadata" (list $ (print $name "-" .)) | nindent 2 }}
spec:
  policyName: {{ $name }}-{{ . }}
  validationActions: [Deny]
{{- end }}
{{- range $role, $verbs := dict "viewer" "get, list" "operator" "get, list, patch" "assigner" "get, list, patch, assign" "custodian" "get, list, patch, handover" "eraser" "get, list, patch, handover, erase" }}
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
    resources: [nodes, pods, events]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ quote $name }}]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, resourceclaimtemplates, deviceclasses]
    verbs: [get]
  - apiGroups: [kubevirt.io, hco.kubevirt.io]
    resources: [kubevirts, hyperconvergeds, virtualmachines, virtualmachineinstances]
    verbs: [get, list]
  # A stopped VM's devices may be in its instancetype, of which KubeVirt keeps a copy in a revision.
  - apiGroups: [instancetype.kubevirt.io]
    resources: [virtualmachineinstancetypes, virtualmachineclusterinstancetypes]
    verbs: [get]
  - apiGroups: [apps]
    resources: [controllerrevisions]
    verbs: [get]
{{- end }}
{{- end }}
