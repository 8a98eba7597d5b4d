"""Our own files, and the locks between our processes. No other package opens the state directory.

`documents` has the format of each file, and `directory` reads and writes any of them. The other
modules each know what one file means.
"""
