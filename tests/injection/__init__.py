"""Injects one fault at each step of a short story, and checks that the promises hold.

`site/` says what a step and a fault are, and brings them into the real processes. `world` brings
them into kubelet and the kernel. `story` plays the story and judges it,
once for each fault of `search`.
"""
