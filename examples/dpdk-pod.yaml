# DPDK's testpmd on one VF of config-vfs.yaml. The node needs hugepages (vm.nr_hugepages).
apiVersion: v1
kind: Pod
metadata:
  generateName: testpmd-
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: YOUR-DPDK-IMAGE
      # The variable is PCIDEVICE_EXAMPLE_COM_FAST-NIC, which a shell cannot name, and dash drops.
      command:
        - sh
        - -c
        - >-
          exec dpdk-testpmd -l 0,1 --in-memory
          -a "$(tr "\0" "\n" < /proc/$$$$/environ | sed -n "s/^PCIDEVICE_.*=//p")"
          -- --total-num-mbufs 2048 --forward-mode icmpecho --stats-period 5
      securityContext:
        capabilities:
          add: [IPC_LOCK]
      resources:
        limits:
          example.com/fast-nic: 1
          hugepages-2Mi: 128Mi
          memory: 512Mi
      volumeMounts:
        - {name: hugepages, mountPath: /dev/hugepages}
  volumes:
    - name: hugepages
      emptyDir: {medium: HugePages}
