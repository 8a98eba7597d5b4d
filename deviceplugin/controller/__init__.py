"""`controller`: assigns idle cards to the resources that Pending pods ask for.

Begin with `decision`, one pure function from pods and reports to requests. The controller keeps no
state of its own, so it can be killed at any moment, or run twice.

    objects      what the decision needs of a pod, a claim, a Node and a VFIONode
    scheduling   the scheduler's simple rules: selectors, affinity, taints and room
    nodes        one node's devices and cards, as the decision counts them
    lookup       which nodes have what, so that no pod is tried on each of them
    verdicts     what a waiting pod is told
    mirror       keeps those objects current, by a list and a watch
    loop         decides after each change, and sends the requests and the Events
    meters       the metrics

A node checks each request against its own facts, and has the last word.
"""
