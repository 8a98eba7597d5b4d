"""The gate, and the loops that watch a device's holders for it.

This package gathers facts and carries out verdicts. The rule itself is `core/handoff/rule.py`.
"""
