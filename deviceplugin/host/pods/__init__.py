"""What the host shows of pods and their processes: kubelet's files, the cgroups and /proc.

The files that we write for the container runtime and for Multus belong here too.
"""
