{{- $taken := dict }}
{{- $extended := dict }}
{{- range .Values.resources }}{{ if .extendedResource }}{{ $_ := set $extended .name true }}{{ end }}{{ end }}
{{- range .Values.resources }}
{{- /* A name can be repeated for other nodes, and has one class for them all. */}}
{{- if and (eq (.api | default "") "dra") (ne (get $taken (trunc 64 .name)) .name) }}
{{- $name := printf "%s.vfio.local" (include "vfio.classStem" .name) }}
{{- if hasKey $taken $name }}
{{- fail (printf "%s and %s would both get the DeviceClass %s." (get $taken $name) .name $name) }}
{{- end }}
{{- if hasKey $taken (trunc 64 .name) }}
{{- fail (printf "%s and %s share the first 64 characters, by which DRA selects." (get $taken (trunc 64 .name)) .name) }}
{{- end }}
{{- $_ := set $taken $name .name }}
{{- $_ := set $taken (trunc 64 .name) .name }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  {{- include "vfio.clusterMetadata" (list $ $name) | nindent 2 }}
spec:
  {{- if hasKey $extended .name }}
  extendedResourceName: {{ quote .name }}
  {{- end }}
  selectors:
    - cel:
        # An attribute holds 64 characters.
        expression: >-
          device.driver == "vfio.local" &&
          device.attributes["vfio.local"].resource == {{ trunc 64 .name | quote }}
---
# A class cannot see a claim's namespace. This one is for a claim that wants nobody's data.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  {{- include "vfio.clusterMetadata" (list $ (print (trimSuffix ".vfio.local" $name) ".unretained.vfio.local")) | nindent 2 }}
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "vfio.local" &&
          device.attributes["vfio.local"].resource == {{ trunc 64 .name | quote }} &&
          !("retainedFor" in device.attributes["vfio.local"])
{{- end }}
{{- end }}
