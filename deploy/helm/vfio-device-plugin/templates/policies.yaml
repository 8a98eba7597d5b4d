{{- if include "vfio.dra" . }}
{{- $name := include "vfio.name" . }}
# Kubelet does not call the driver for a claim's second pod, so only the API server can stop it.
# Our entry in status.devices is the lock: it is there from Prepare until the pod is really gone.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "vfio.clusterMetadata" (list $ (print $name "-one-pod-per-claim")) | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [resourceclaims/status]
  variables:
    - name: ours
      expression: object.?status.?allocation.?devices.?results.orValue([]).exists(r, r.driver == 'vfio.local')
    - name: consumers
      expression: object.?status.?reservedFor.orValue([])
    - name: added
      expression: variables.consumers.filter(c, !oldObject.?status.?reservedFor.orValue([]).exists(o, o.uid == c.uid))
    - name: locked
      expression: oldObject.?status.?devices.orValue([]).exists(d, d.driver == 'vfio.local')
    - name: ownedByPod
      expression: oldObject.metadata.?ownerReferences.orValue([]).exists(o, o.kind == 'Pod')
  validations:
    - expression: >-
        !variables.ours || !variables.added.exists(c, c.resource == 'pods') ||
        (size(variables.consumers.filter(c, c.resource == 'pods')) == 1 && !variables.locked)
      message: a VFIO claim serves one pod at a time, and another pod still has this one
    - expression: "!variables.ours || !variables.added.exists(c, c.resource == 'podgroups')"
      message: a VFIO claim serves one pod at a time, so it cannot be reserved for a pod group
    - expression: variables.ours || !variables.locked || variables.ownedByPod
      message: the claim stays allocated until vfio.local has removed its status.devices entries
---
# RBAC cannot keep a node's driver to that node's slices.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "vfio.clusterMetadata" (list $ (print $name "-own-slices")) | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
  matchConditions:
    - name: written-by-the-plugin
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'
  variables:
    - name: slice
      expression: "request.operation == 'DELETE' ? oldObject : object"
  validations:
    - expression: >-
        variables.slice.spec.driver == 'vfio.local' && variables.slice.spec.?nodeName.orValue('') in
        {{ include "vfio.ownNode" . }}
      message: the plugin may write only its own slices, on its own node
{{- range list "one-pod-per-claim" "own-slices" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "vfio.clusterMetadata" (list $ (print $name "-" .)) | nindent 2 }}
spec:
  policyName: {{ $name }}-{{ . }}
  validationActions: [Deny]
{{- end }}
{{- end }}
