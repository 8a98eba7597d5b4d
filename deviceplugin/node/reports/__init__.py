"""What `serve` tells others of its work: the log, the history, `served.json` and the counters.

Each follows the published states, so no pod ever waits for one of them.
"""
