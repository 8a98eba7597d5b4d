"""Erases NVMe drives.

`eraser` checks the consent and keeps the drive's record. `wipe` sends the commands to the drive.
"""
