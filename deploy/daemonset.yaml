# Rendered by scripts/manifests. Put in your own image and resources before you apply it.
---
# Source: vfio-device-plugin/templates/config.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: "vfio-device-plugin"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: vfio-device-plugin
    app.kubernetes.io/name: vfio-device-plugin
data:
  config.yaml: |
    resources:
    - name: nvidia.com/A10
      selectors:
      - id: 10de:2236
---
# Source: vfio-device-plugin/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "vfio-device-plugin"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: vfio-device-plugin
    app.kubernetes.io/name: vfio-device-plugin
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: "vfio-device-plugin"
      app.kubernetes.io/instance: "vfio-device-plugin"
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: vfio-device-plugin
        app.kubernetes.io/name: vfio-device-plugin
    spec:
      priorityClassName: "system-node-critical"
      serviceAccountName: "default"
      serviceAccount: "default"
      # That would give the privileged container a token too.
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostPID: true
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: plugin
          image: "localhost/vfio-device-plugin:0.4.0"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --metrics-address=:9400
            - --rescan-interval=30
            - --log-format=text
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: VFIO_DP_CONFIG
              value: /etc/vfio-device-plugin/config.yaml
            - name: VFIO_DP_KUBELET_DIR
              value: "/var/lib/kubelet"
            - name: VFIO_DP_HANDOFF_GUARD
              value: "true"
          ports:
            - name: metrics
              containerPort: 9400
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          securityContext:
            runAsUser: 0 # kubelet's directories are root's
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            capabilities:
              drop: [ALL]
              add: [SYS_PTRACE, DAC_READ_SEARCH]
            appArmorProfile:
              type: Unconfined
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 10m
              memory: 96Mi
          volumeMounts:
            - name: config
              mountPath: /etc/vfio-device-plugin
              readOnly: true
            - name: state
              mountPath: /var/lib/vfio-device-plugin
            - name: run
              mountPath: /var/run/vfio-device-plugin
            - name: device-plugins
              mountPath: "/var/lib/kubelet/device-plugins"
            - name: pod-resources
              mountPath: "/var/lib/kubelet/pod-resources"
              readOnly: true
            - name: dev-vfio
              mountPath: /dev/vfio
              readOnly: true
            # Each subtree by itself: a read-only mount of all of /sys would leave the cgroups writable.
            - name: cgroups
              mountPath: /sys/fs/cgroup
              readOnly: true
              recursiveReadOnly: IfPossible
            # The pod's own /sys has the devices, but not the names of the node's interfaces.
            - name: sys-devices
              mountPath: /sys/devices
              readOnly: true
            - name: cdi
              mountPath: /var/run/cdi
            - name: device-info
              mountPath: /var/run/k8s.cni.cncf.io/devinfo/dp
      volumes:
        - name: config
          configMap:
            name: vfio-device-plugin
        - name: state
          hostPath:
            path: "/var/lib/vfio-device-plugin"
            type: DirectoryOrCreate
        - name: run
          hostPath:
            path: "/var/run/vfio-device-plugin"
            type: DirectoryOrCreate
        - name: device-plugins
          hostPath:
            path: "/var/lib/kubelet/device-plugins"
            type: Directory
        - name: pod-resources
          hostPath:
            path: "/var/lib/kubelet/pod-resources"
            type: Directory
        - name: dev-vfio
          hostPath:
            path: "/dev/vfio"
            type: DirectoryOrCreate
        - name: cgroups
          hostPath:
            path: "/sys/fs/cgroup"
            type: Directory
        - name: sys-devices
          hostPath:
            path: "/sys/devices"
            type: Directory
        - name: cdi
          hostPath:
            path: "/var/run/cdi"
            type: DirectoryOrCreate
        - name: device-info
          hostPath:
            path: "/var/run/k8s.cni.cncf.io/devinfo/dp"
            type: DirectoryOrCreate
