{{- $taken := dict }}
{{- range .Values.resources }}
{{- if eq (.api | default "") "dra" }}
{{- $name := printf "%s.vfio.local" (regexReplaceAll "[^a-z0-9]+" (lower .name) "-" | trunc -200 | trimAll "-") }}
{{- if hasKey $taken $name }}
{{- fail (printf "%s and %s would both get the DeviceClass %s." (get $taken $name) .name $name) }}
{{- end }}
{{- $_ := set $taken $name .name }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $name }}
spec:
  selectors:
    - cel:
        # An attribute holds 64 characters.
        expression: >-
          device.driver == "vfio.local" &&
          device.attributes["vfio.local"].resource == {{ trunc 64 .name | quote }}
{{- end }}
{{- end }}
