apiVersion: v2
name: vfio-device-plugin
description: Hands VFIO devices to Kubernetes pods, one owner at a time
type: application
version: 0.1.0
appVersion: 0.1.0
