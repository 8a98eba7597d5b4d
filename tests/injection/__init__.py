"""Injects one fault at each step of a short story, and checks that the promises hold.

`steps` says what a step and a fault are. `site/` brings them into the real processes, and `world`
into kubelet and the kernel. `story` plays the story and judges it, and `search` plays it for each.
"""
