"""A simulated host and a stand-in kubelet, between which `demo` runs the real `serve`.

Begin with `rig.py`, which puts the three together. This package is installed with the product, so
it has only what the demo needs. `tests/sim/` extends its classes for the tests and the benchmark.
"""
