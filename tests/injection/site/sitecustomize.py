"""Python loads this into each process that has this folder on its PYTHONPATH."""

import sys

import syscalls

_arguments = sys.orig_argv
_is_command = "deviceplugin" in _arguments
syscalls.intercept(_arguments[_arguments.index("deviceplugin") + 1] if _is_command else None)
