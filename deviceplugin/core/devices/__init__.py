"""What a device is, which one it is after a reboot, and what has gone wrong with it.

Nothing here knows of resources or pods.
"""
