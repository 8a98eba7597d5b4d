"""What `serve` tells of its work: in the log, the history and the counters, and to the commands.

Each follows the published states or the history, so no pod ever waits for one of them.
"""
