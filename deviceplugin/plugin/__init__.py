"""The front end for kubelet's device plugin API: one gRPC server for each resource.

This package speaks the protocol. What to answer is decided in `node/`, which DRA shares.

- `servicer.py` answers kubelet's calls. Begin there.
- `prestart.py` works out which pod a call of PreStartContainer is for.
- `grace.py` says which drives ListAndWatch shows as Healthy while they are erased.
- `registration.py` keeps one resource registered with kubelet.
- `frontend.py` starts and stops those registrations as resources come and go.
"""
