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
                    Requests to set or clear a quarantine, by device or for `all`. The node applies
                    each once. Removing one changes nothing.
                  type: object
                  maxProperties: 256
                  additionalProperties:
                    type: object
                    required: [id]
                    properties:
                      id: &id
                        description: Any text that no earlier request for this device had.
                        type: string
                        maxLength: 64
                      by: &by
                        description: The name by which the API server knows whoever writes this.
                        type: string
                        maxLength: 512
                      seen:
                        description: From status.asOf. The request does nothing to a newer state.
                        type: number
                      version:
                        description: From status.asOf.versions. It does the same, with no clock.
                        type: string
                        maxLength: 64
                      path: &text {type: string, maxLength: 256}
                      serial: *text
                      reason: {type: string, maxLength: 500}
                      clear: {type: boolean}
                retention:
                  description: >-
                    Requests to give a device to a namespace, to free it as it is, or to forget the
                    record of an absent one. The key is the device's address, or the record's ID.
                    They take the verb `handover` on this object.
                  type: object
                  maxProperties: 256
                  additionalProperties:
                    type: object
                    required: [id, by, version]
                    properties:
                      id: *id
                      by: *by
                      version: &version
                        description: >-
                          The device's dataVersion in the status, followed after commas by those of
                          the rest of its IOMMU group. The request does nothing to a newer state.
                        type: string
                        maxLength: 2048
                      path: *text
                      serial: *text
                      retainFor: {type: string, maxLength: 63}
                      keepData: {type: boolean}
                      forget: {type: boolean}
                erase:
                  description: Requests to erase a drive. They take the verb `erase` on this object.
                  type: object
                  maxProperties: 256
                  additionalProperties:
                    type: object
                    required: [id, by, version, serial]
                    properties:
                      id: *id
                      by: *by
                      version: *version
                      path: *text
                      serial: *text
                      method:
                        description: By default, the eraseMethod of the drive's resource.
                        type: string
                        enum: [auto, sanitize, format, zeroes]
                assign:
                  description: >-
                    Requests to assign a card to a resource or to the host, to take a person's choice
                    back, or to try the card. They take the verb `assign` on this object.
                  type: object
                  maxProperties: 256
                  additionalProperties:
                    type: object
                    required: [id, by]
                    properties:
                      id: *id
                      by: *by
                      path: *text
                      resource: {type: string, maxLength: 317}
                      host: {type: boolean}
                      clear: {type: boolean}
                      trial: {type: boolean}
                      pod:
                        description: >-
                          The UID of the pod for which the controller asks. The node then takes only
                          an idle card that no person has assigned, and only if it has this version.
                        type: string
                        maxLength: 64
                      version: {type: string, maxLength: 20}
                      at: {type: number}
                      expires: {type: number}
                diff:
                  description: Configurations, of which the node says what it would do under each.
                  type: object
                  maxProperties: 4
                  additionalProperties:
                    type: object
                    required: [config, expires]
                    properties:
                      config: {type: string, maxLength: 262144}
                      expires: {type: number}
                      prepares: {type: boolean}
                      restores: {type: boolean}
                init:
                  description: Questions of which devices the node could pass to a VM.
                  type: object
                  maxProperties: 4
                  additionalProperties:
                    type: object
                    required: [expires]
                    properties:
                      expires: {type: number}
                      namespace: {type: string, maxLength: 63}
                history:
                  description: >-
                    Questions for the entries about one serial, or for the receipts of the erases
                    that were requested under one ID.
                  type: object
                  maxProperties: 4
                  additionalProperties:
                    type: object
                    required: [expires]
                    properties:
                      expires: {type: number}
                      serial: *text
                      request: {type: string, maxLength: 64}
                      skip: {type: integer, minimum: 0}
            status:
              description: Written by the node's plugin. See docs/fleet.md for the fields.
              type: object
              x-kubernetes-preserve-unknown-fields: true
