"""The scan of /proc, while the processes change under it."""

import os

from deviceplugin.host.io.files import node_number
from deviceplugin.host.pods import processes


def test_a_forbidden_file_that_is_closed_as_we_look_does_not_end_the_scan(tmp_path, monkeypatch):
    with open(tmp_path / "forbidden", "w") as forbidden, open(tmp_path / "node", "w") as node:
        real_stat, closing = os.stat, os.fstat(forbidden.fileno())

        def stat(*arguments, **options):
            """As the kernel answers for another user's FUSE mount, or under an LSM."""
            status = real_stat(*arguments, **options)
            if os.path.samestat(status, closing):
                forbidden.close()
                raise PermissionError
            return status

        with monkeypatch.context() as patched:
            patched.setattr(os, "stat", stat)
            found = processes.openers()
        assert forbidden.closed
        assert found[node_number(os.fstat(node.fileno()))] == [os.getpid()]
