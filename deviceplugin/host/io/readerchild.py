"""The child process of `driverreads`. It reads the files that it is told to, until its input ends.

It runs as a script and imports nothing of ours, so that it starts quickly.
"""

import marshal
import os
import sys


def answer(path: str, flags: int, size: int) -> bytes | int:
    """The start of the file, or the errno."""
    try:
        descriptor = os.open(path, flags)
        try:
            return os.read(descriptor, size) if size else b""
        finally:
            os.close(descriptor)
    except OSError as error:
        return error.errno or 0


def main() -> None:
    reply: bytes | int = b""  # a first, empty reply tells the parent that we are ready
    while True:
        marshal.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        try:
            reply = answer(*marshal.load(sys.stdin.buffer))
        except EOFError:
            return


if __name__ == "__main__":
    main()
