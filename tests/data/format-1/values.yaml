resources: []
serveAll: false
handoffGuard: true
image:
  repository: localhost/vfio-device-plugin
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []
prepare:
  enabled: false
  modulesDir: /lib/modules
dra:
  keep: false
kubeletDir: /var/lib/kubelet
devicePluginDir: /var/lib/kubelet/device-plugins
stateDir: /var/lib/vfio-device-plugin
rescanInterval: 30
logFormat: text
extraEnv: []
metrics:
  port: 9400 # the probes use it too
  podMonitor:
    enabled: false
    labels: {}
  rules:
    enabled: false
    labels: {}
containerResources:
  requests:
    cpu: 10m
    memory: 96Mi
  limits:
    memory: 256Mi
priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}
podAnnotations: {}
seLinuxOptions: {}
openshift:
  scc: "" # the SecurityContextConstraints that the pod may use, such as privileged
