apiVersion: v2
name: vfio-device-plugin
description: Hands VFIO devices to Kubernetes pods, one owner at a time
type: application
version: 0.4.0
appVersion: 0.4.0
# The pod uses appArmorProfile and recursiveReadOnly. "-0" admits versions such as 1.30.4-eks-1.
kubeVersion: ">=1.30.0-0"
