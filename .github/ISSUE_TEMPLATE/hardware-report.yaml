name: Hardware report
description: Tell us how the plugin did on a physical device, whether it worked or not.
title: "Hardware report: "
body:
  - type: markdown
    attributes:
      value: |
        Our tests use emulated devices only, so every report teaches us something. One that says "it works" counts too.

        Run the commands below as root on the node. If you have a configuration file, add `--config FILE` to each.
  - type: input
    id: hardware
    attributes:
      label: Hardware
      description: The server or mainboard, and the device that you passed through.
    validations:
      required: true
  - type: input
    id: software
    attributes:
      label: Software
      description: The output of `vfio-device-plugin --version` and `uname -r`, and your versions of Kubernetes, the container runtime and KubeVirt.
    validations:
      required: true
  - type: textarea
    id: outcome
    attributes:
      label: What happened
      description: Did a VM start with the device? If not, what did you expect, and what did you see?
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: Output of doctor
      description: Run `vfio-device-plugin doctor`. It changes nothing.
      render: text
    validations:
      required: true
  - type: textarea
    id: selftest
    attributes:
      label: Output of selftest
      description: >-
        Run `vfio-device-plugin selftest ADDRESS` while no VM has the device. It opens the device as QEMU would,
        which resets it. USB devices have no such test.
      render: text
  - type: textarea
    id: snapshot
    attributes:
      label: Snapshot
      description: >-
        Run `vfio-device-plugin snapshot node.tar.gz`, and drop the file here. It leaves out serial numbers and MAC
        addresses. It does name the pods, processes, network interfaces and mounts that use devices, so look into it
        first if those are confidential.
  - type: textarea
    id: config
    attributes:
      label: Configuration
      description: Your configuration file, or the `resources` of your chart values.
      render: yaml
  - type: checkboxes
    id: consent
    attributes:
      label: May we keep it?
      options:
        - label: You may add my snapshot and configuration to the project's tests.
