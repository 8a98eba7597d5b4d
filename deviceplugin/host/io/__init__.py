"""Reading, writing and watching files on a node that may be sick.

The modules here make no sense of what they read. They let a caller give up on a call that hangs,
and keep "it is not there" apart from "it could not be read". Begin with the first two:

- `failures` tells an absent file from a failed read.
- `deadlines` stops waiting for a call that hangs. `threads` has the threads for such calls.
- `files` has the plain reads and the atomic writes, and `paths` says where the host's files are.
- `driverreads` leaves the reads on which a driver can hang to a child process, `readerchild`.
- `watch` tells of changes in directories.
"""
