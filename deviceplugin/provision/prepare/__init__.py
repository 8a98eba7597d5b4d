"""Carries out `bind`, `unbind` and `prepare`: drivers, VFs, mediated devices and vGPUs.

What is to be done is decided in `plans/`. Begin with `rounds`, which works through those plans.
`watch` repeats the rounds. `drivers`, `vfs`, `mdevs` and `vgpus` each make one kind of change.
"""
