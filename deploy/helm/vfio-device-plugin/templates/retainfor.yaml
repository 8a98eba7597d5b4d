{{- /*
Each name by which a pod or a claim can ask for a `retainFor` resource, with the namespaces that
may. A name can be repeated for other nodes, and is open to all if one of its entries is.
*/}}
{{- $kept := dict }}
{{- $open := dict }}
{{- range .Values.resources }}
{{- $resource := . }}
{{- $names := list }}
{{- if or (ne (.api | default "") "dra") .extendedResource }}{{ $names = list .name }}{{ end }}
{{- if eq (.api | default "") "dra" }}
{{- $stem := include "vfio.classStem" .name }}
{{- $names = concat $names (list (print $stem ".vfio.local") (print $stem ".unretained.vfio.local")) }}
{{- end }}
{{- range $names }}
{{- if $resource.retainFor }}
{{- $_ := set $kept . (append (get $kept . | default list) $resource.retainFor | uniq) }}
{{- else }}
{{- $_ := set $open . true }}
{{- end }}
{{- end }}
{{- end }}
{{- range keys $open }}{{ $_ := unset $kept . }}{{ end }}
{{- if $kept }}
{{- $name := print (include "vfio.name" .) "-retain-for" }}
# A stranger's pod would never pass the gate. But kubelet would keep the device for it meanwhile,
# and so lock the owner out. Only the API server can refuse it before it is scheduled.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "vfio.clusterMetadata" (list $ $name) | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    # Creation alone, so that a pod from before an edit can still be changed and deleted.
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
      {{- if include "vfio.dra" . }}
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [resourceclaims]
      {{- end }}
  variables:
    - name: spec
      expression: dyn(object).spec
    # The API server takes a request for a device only beside an equal limit, so the limits tell.
    - name: containers
      expression: variables.spec.?containers.orValue([]) + variables.spec.?initContainers.orValue([])
    - name: limits
      expression: >-
        variables.containers.map(container, container.?resources.?limits.orValue({}))
        .map(limits, limits.filter(name, name.contains('/') && string(limits[name]) != '0')
        .map(name, name.replace('deviceclass.resource.kubernetes.io/', '')))
    - name: classes
      expression: >-
        variables.spec.?devices.?requests.orValue([]).map(request,
        (has(request.exactly) ? [request.exactly] : request.?firstAvailable.orValue([]))
        .map(each, each.deviceClassName))
    # A list of names for each container or request.
    - name: asked
      expression: dyn(variables.limits) + dyn(variables.classes)
    {{- /* One expression may have only 100,000 characters. */}}
    {{- $parts := keys $kept | sortAlpha | chunk 200 }}
    {{- range $number, $names := $parts }}
    {{- $part := dict }}
    {{- range $names }}{{ $_ := set $part . (get $kept .) }}{{ end }}
    - name: kept{{ $number }}
      expression: {{ toJson $part | quote }}
    - name: refused{{ $number }}
      expression: >-
        variables.asked.map(names, names.filter(name, name in variables.kept{{ $number }} &&
        !(request.namespace in variables.kept{{ $number }}[name]))).filter(names, size(names) > 0)
    {{- end }}
  validations:
    {{- range $number, $_ := $parts }}
    - expression: size(variables.refused{{ $number }}) == 0
      # It does not say which namespace, since no tenant is told of another.
      messageExpression: >-
        string(variables.refused{{ $number }}[0][0]) +
        " is kept for another namespace; ask the cluster's operator"
      reason: Forbidden
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "vfio.clusterMetadata" (list $ $name) | nindent 2 }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
{{- end }}
