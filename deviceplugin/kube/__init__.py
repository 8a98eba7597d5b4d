"""Access to Kubernetes' API server. Begin with `client`, through which every call goes.

`resource` has the calls of the DRA driver, and `kubectl` connects `kubectl vfio` as kubectl would.
The client is slow to load, so `serve` imports this package only once it needs the API server.
"""
