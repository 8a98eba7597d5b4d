"""Lets `python -m deviceplugin.cli.kubectl` run `kubectl vfio`."""

from deviceplugin.cli.kubectl import main

main()
