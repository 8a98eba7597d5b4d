# How many scratch drives one tenant may have at a time. See docs/shared-cloud.md.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: drives
  namespace: team-a
spec:
  hard:
    requests.example.com/scratch: "4"
