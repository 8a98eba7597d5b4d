"""Assignments: which resource a card serves, where several with `prepare.onDemand` could use it.

A *card* is a PCI function that is no VF, with its IOMMU group and all that is made of it. A parent
of mediated devices that is no PCI device is a card too.

- `uses` says what a resource would make of a card: the whole card, VFs, mdevs or vGPUs.
- `records` has what is stored for each card, and `progress` is how such a record moves on.
  Read `progress` to see what happens between an assignment and the card's new devices.
- `goals` finds each record's card, and writes the result into the configuration. So the pools and
  the planners go by the configuration alone, as they do for any other device.
"""
