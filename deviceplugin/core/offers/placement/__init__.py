"""Which of the available devices a container should get.

Each set of devices has a cost, and the cheapest set wins.

- `tree` arranges one resource's devices as they hang on the PCIe bus.
- `costs` says what a set costs. To change what is preferred, change that file alone.
- `search` finds the cheapest set without trying each one.
- `choice` is the way in. It adds what is not a matter of the tree: the partitions, and the pod's
  other resources.
"""
