# What `vfio-device-plugin kubevirt --vm nvidia.com/A10` prints under config-whole-card.yaml.
apiVersion: kubevirt.io/v1
kind: VirtualMachine
metadata:
  name: vfio-example
spec:
  runStrategy: Always
  template:
    spec:
      domain:
        memory:
          guest: 2Gi
        devices:
          disks:
            - name: root
              disk:
                bus: virtio
          hostDevices:
            - name: device0
              deviceName: nvidia.com/A10
            - name: device1
              deviceName: nvidia.com/A10-audio
      volumes:
        - name: root
          containerDisk:
            image: YOUR-CONTAINER-DISK
