apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: vfionodes.vfio.local
spec:
  group: vfio.local
  scope: Cluster
  names: {kind: VFIONode, plural: vfionodes, singular: vfionode}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Devices, type: integer, jsonPath: .status.totals.devices}
        - {name: Free, type: integer, jsonPath: .status.totals.free}
        - {name: Owned, type: integer, jsonPath: .status.totals.owned}
        - {name: Withheld, type: integer, jsonPath: .status.totals.withheld}
        - {name: Faults, type: integer, jsonPath: .status.faults}
        - {name: Version, type: string, jsonPath: .status.version}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Finding, type: string, jsonPath: ".status.findings[0].problem", priority: 1}
      schema:
        openAPIV3Schema:
          description: One node's VFIO devices. It is named after its Node, and goes with it.
          type: object
          properties:
            spec:
              type: object
              properties:
                quarantine:
                  description: >-
                    Requests to set or clear a quarantine, by device. The node applies each once.
                    Removing one changes nothing.
                  type: object
                  maxProperties: 64
                  additionalProperties:
                    type: object
                    required: [id]
                    properties:
                      id:
                        description: Any text that no earlier request for this device had.
                        type: string
                        maxLength: 64
                      reason: {type: string, maxLength: 500}
                      clear: {type: boolean}
            status:
              description: Written by the node's plugin. See docs/fleet.md for the fields.
              type: object
              x-kubernetes-preserve-unknown-fields: true
