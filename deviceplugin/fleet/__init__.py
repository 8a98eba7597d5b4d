"""The VFIONode, in which each node reports its devices, and what `kubectl vfio` makes of them all.

Begin with the object's two halves, which the node's side in `cluster/` shares: `nodereport` is its
status, and `requests` is its spec. `reports` reads every node's object, and gives the `Fleet` of
`reported`. The other modules each serve a command, whose flags and output are in `cli/kubectl/`:

    list                          overview
    why                           why, with workloads, unscheduled, demand and explanation
    doctor                        checks, demand
    fit                           fit, sparecards, trials
    init                          questions
    diff                          proposals, questions
    history                       questions, historypages
    assign                        asking
    quarantine, retain, release   targets, bulk, asking, erases

Only `reports`, `workloads`, `asking`, `questions` and `erases` talk to the API server. The
controller builds on `sparecards` and `trials`.
"""
