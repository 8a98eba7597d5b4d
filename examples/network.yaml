# Lets a KubeVirt SR-IOV interface use the VFs of config-vfs.yaml.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: fast
  annotations:
    k8s.v1.cni.cncf.io/resourceName: example.com/fast-nic
spec:
  config: '{"cniVersion": "0.3.1", "name": "fast", "type": "sriov"}'
