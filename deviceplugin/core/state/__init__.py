"""The whole node as one immutable value, from which `serve` and the commands answer.

`look/` reads the facts that go into it.
"""
