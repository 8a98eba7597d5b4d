"""The calls to NVIDIA's Fabric Manager. Nothing imports this unless a resource has `fabric`.

`client` is what the rest uses. It runs `child`, which alone loads NVIDIA's library.
"""
