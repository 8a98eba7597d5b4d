"""The lab: a throwaway QEMU guest with an IOMMU and real VFIO. `README.md` says how to use it.

`__main__.py` has the two commands. `setup` is in `build.py`. `run` is in `boot.py`, which starts
the machine of `machine.py` and serves it through `control.py`. `agent.py` and `guest/` run inside
the guest.
"""
