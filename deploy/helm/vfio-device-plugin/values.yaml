# Set `resources`, or `serveAll`. There is no default, as it could take another plugin's hardware.
# With `cluster.enabled` alone, nothing is offered, and `kubectl vfio init` writes the resources.
# `resources` becomes the configuration (docs/configuration.md); an edit applies with no restart.
# Quote every ID: Helm reads 0300 and 1e04 as numbers.
resources: []
# Offer every VFIO-bound device, as vfio.local/<vendor>_<device>.
serveAll: false

# true: also see processes outside pods. That takes hostPID, SYS_PTRACE, DAC_READ_SEARCH and an
# unconfined AppArmor profile, which together amount to root on the node.
# pods: guard against pods alone, with none of the four.
handoffGuard: true

# No image is published: build one with scripts/release, and push it to your registry.
image:
  repository: localhost/vfio-device-plugin
  tag: "" # the chart's appVersion
  digest: "" # sha256:..., which pins the image whatever the tag says
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Applies the resources' `prepare` keys, in a privileged container with hostPID.
prepare:
  # Once, in an init container, whenever the pod starts.
  enabled: false
  # All the time, in a second container, so that an edit needs no restart.
  watch: false
  # Also give back what it bound or made, once no resource selects it and no pod has it.
  restore: false
  # Something else runs `prepare` on the nodes, such as deploy/vfio-prepare.service.
  external: false
  modulesDir: /lib/modules

# Each node publishes a VFIONode for `kubectl vfio`, writes Events, and follows its labels.
cluster:
  enabled: false

# Assigns idle cards to what Pending pods ask for. It runs only while a resource has `onDemand`.
controller:
  # With false, cards change only when a person runs `assign`.
  enabled: true
  containerResources: {} # by default it requests 10m and 96Mi, and is limited to 512Mi
  priorityClassName: ""
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  affinity: {}

# DRA is on while a resource has `api: dra`.
dra:
  # Keep it on after the last such resource has moved, until its claims are gone.
  keep: false

# The folders of Fabric Manager's socket and library are mounted while a resource has `fabric`.
fabric:
  # Keep the default ones mounted after the last such key has gone, until its VMs are gone too.
  keep: false

kubeletDir: /var/lib/kubelet
# Kubelet keeps this one here, whatever its --root-dir.
devicePluginDir: /var/lib/kubelet/device-plugins
stateDir: /var/lib/vfio-device-plugin

rescanInterval: 30
logFormat: text
# More arguments for `serve`.
extraArgs: []
# These apply to every container of the pod.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# VMs run on while a node's plugin is replaced, but no new one starts there. There is never a surge.
updateStrategy:
  type: RollingUpdate # or OnDelete
  rollingUpdate:
    maxUnavailable: 10% # of the nodes, rounded up; or a number

metrics:
  port: 9400 # the probes use it too
  # Both need the Prometheus operator.
  podMonitor:
    enabled: false
    labels: {}
    interval: "" # between scrapes, such as 30s; by default Prometheus's own
  rules:
    enabled: false
    labels: {}
    alertLabels: {} # on every alert, as for routing
    disabled: [] # names of alerts to leave out
  # A ConfigMap for Grafana's sidecar. With no labels it gets grafana_dashboard: "1".
  dashboard:
    enabled: false
    labels: {}

# Lets nothing into the pod but scrapes of the metrics port.
networkPolicy:
  enabled: false
  from: [] # who may scrape, as in a NetworkPolicy's ingress rule; empty means anyone

# Room for `serve` with DRA and 4,096 devices, and for a command beside it (docs/performance.md).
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
podLabels: {}
commonLabels: {} # on every object

# Set these at the first install: a DaemonSet's selector cannot change.
nameOverride: ""
fullnameOverride: ""

# Neither has been tried. On an SELinux node, start from {type: spc_t}.
seLinuxOptions: {}
openshift:
  scc: "" # the SecurityContextConstraints that the pod may use, such as privileged
