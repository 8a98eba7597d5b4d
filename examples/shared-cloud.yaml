# Values for a cloud whose tenants share its drives. docs/shared-cloud.md explains them.
cluster: {enabled: true}
prepare: {watch: true}
logFormat: json
resources:
  # A drive that keeps one tenant's data. It has to come before the pool, which would take it too.
  - name: example.com/team-a-db
    selectors: [{id: "144d:a808", serial: S4EWNX0R}]
    retainFor: team-a
    prepare: true
  # Scratch drives for any tenant. Each is erased when its VM stops.
  - name: example.com/scratch
    nodeSelector: {pool: storage}
    selectors: [{id: "144d:a808"}]
    reclaimPolicy: erase
    prepare: true
