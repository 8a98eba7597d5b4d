"""The simulated node of the tests and the benchmark. Begin with `rig.py`.

Each class extends one of `deviceplugin/sim/` with all that the demo does not need.

The benchmark imports this package, so mypy checks it. Scripts of `tests/lab/inside/` import it in
the lab's guest, so it keeps clear of pytest and of the rest of `tests/`.
"""
