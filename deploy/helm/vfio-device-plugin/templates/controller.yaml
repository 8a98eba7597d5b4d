{{- if include "vfio.controller" . }}
{{- $name := include "vfio.controllerName" . }}
{{- $settings := .Values.controller | default dict }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "vfio.controllerMetadata" (list . dict) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "vfio.clusterMetadata" (list $ $name) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods, nodes]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [list, watch]
  - apiGroups: [vfio.local]
    resources: [vfionodes]
    verbs: [list, watch, patch, assign]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "vfio.clusterMetadata" (list $ $name) | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ .Release.Namespace | quote }}
---
# To RBAC, `patch` is any change of the object, such as a quarantine of the whole node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "vfio.clusterMetadata" (list $ $name) | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [vfio.local]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [vfionodes]
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [events]
  matchConditions:
    - name: written-by-the-controller
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'
  variables:
    - name: isEvent
      expression: request.resource.resource == 'events'
    - name: before
      expression: dyn(oldObject).?spec.?assign.orValue({})
    - name: after
      expression: dyn(object).?spec.?assign.orValue({})
    - name: changed
      expression: variables.after.filter(card, variables.before[?card] != variables.after[?card])
  validations:
    - expression: >-
        !variables.isEvent || (dyn(object).?reason.orValue('') == 'WaitingForCard' &&
        dyn(object).involvedObject.?kind.orValue('') in ['Pod', 'VirtualMachineInstance'])
      message: the controller may only tell a pod or a VM that it waits for a card
      reason: Forbidden
    - expression: >-
        variables.isEvent || (
        {{- range list "quarantine" "retention" "erase" "diff" "init" "history" }}
        dyn(object).?spec.?{{ . }} == dyn(oldObject).?spec.?{{ . }} &&
        {{- end }}
        {{- range list "labels" "annotations" "ownerReferences" "finalizers" }}
        dyn(object).metadata.?{{ . }} == dyn(oldObject).metadata.?{{ . }} &&
        {{- end }}
        variables.before.all(card, card in variables.after))
      message: the controller may change nothing of a VFIONode but to add assignments
      reason: Forbidden
    - expression: >-
        variables.isEvent || variables.changed.map(card, variables.after[card]).all(each,
        each.?pod.orValue('') != '' && has(each.resource) && has(each.version) && has(each.expires) &&
        !has(each.host) && !has(each.clear) && !has(each.trial))
      message: the controller may only assign a card to a resource, for a pod
      reason: Forbidden
    - expression: >-
        variables.isEvent || variables.changed.all(card,
        !(card in variables.before) || has(variables.before[card].pod) ||
        (dyn(oldObject).?status.?assign[?card].?id.orValue('') == variables.before[card].id &&
        !dyn(oldObject).status.assign[card].?open.orValue(false)))
      message: the controller may not replace a person's request that is still open
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "vfio.clusterMetadata" (list $ $name) | nindent 2 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
---
# Two at once do no harm, so a rollout needs no lease.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "vfio.controllerMetadata" (list . dict) | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "vfio.controllerSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "vfio.controllerLabels" (list . .Values.podLabels) | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with index $settings $key }}
      {{ $key }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: controller
          {{- include "vfio.image" . | nindent 10 }}
          args:
            - controller
            - --metrics-address=:{{ .Values.metrics.port }}
            - --log-format={{ .Values.logFormat }}
          ports:
            - name: metrics
              containerPort: {{ .Values.metrics.port }}
          {{- include "vfio.probes" . | nindent 10 }}
          securityContext:
            runAsNonRoot: true
            {{- if not .Values.openshift.scc }}
            # OpenShift chooses a user itself, and refuses any other.
            runAsUser: 65532
            {{- end }}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            capabilities:
              drop: [ALL]
          resources:
            {{- $usual := dict "requests" (dict "cpu" "10m" "memory" "96Mi") "limits" (dict "memory" "512Mi") }}
            {{- $settings.containerResources | default $usual | toYaml | nindent 12 }}
{{- end }}
