# Runs one command of the image on one node, with the rights that `bind` needs.
apiVersion: v1
kind: Pod
metadata:
  name: vfio-toolbox
  namespace: kube-system
spec:
  nodeName: YOUR-NODE
  restartPolicy: Never
  hostPID: true
  containers:
    - name: toolbox
      image: YOUR-IMAGE
      args: [bind, "--yes", "0000:3b:00.0"]
      securityContext:
        privileged: true
      volumeMounts:
        - {name: sys, mountPath: /sys}
        - {name: dev-vfio, mountPath: /dev/vfio}
        - {name: modules, mountPath: /lib/modules, readOnly: true}
        - {name: kubelet, mountPath: /var/lib/kubelet, readOnly: true}
        - {name: state, mountPath: /var/lib/vfio-device-plugin}
        - {name: run, mountPath: /var/run/vfio-device-plugin, readOnly: true}
  volumes:
    - {name: sys, hostPath: {path: /sys}}
    - {name: dev-vfio, hostPath: {path: /dev/vfio, type: DirectoryOrCreate}}
    - {name: modules, hostPath: {path: /lib/modules}}
    - {name: kubelet, hostPath: {path: /var/lib/kubelet}}
    - {name: state, hostPath: {path: /var/lib/vfio-device-plugin, type: DirectoryOrCreate}}
    - {name: run, hostPath: {path: /var/run/vfio-device-plugin, type: DirectoryOrCreate}}
