"""A stand-in for NVIDIA's Fabric Manager and its client library, and a server that has them."""
