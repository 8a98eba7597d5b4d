"""Erases NVMe drives.

`eraser` checks the consent. `attempt` keeps the drive's record during one erase, and writes the
receipt. `wipe` sends the commands to the drive, and `marks` is how it checks them.
"""
