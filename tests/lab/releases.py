"""Releases as a user builds them: this checkout's, by the tutorial's commands, and the last one."""

import os
import re
import shutil
import subprocess
import textwrap

from deviceplugin import __version__
from tests.support import TOP

LAST_COMMIT, LAST_VERSION = "2b2d080", "0.3.0"
CHART = f"dist/vfio-device-plugin-{__version__}.tgz"
BEFORE_RETENTION = "71acb35"
"""The commit of 0.2.0."""


def blocks(page, language="sh"):
    found = re.findall(
        rf"^ *```{language}\n(.*?)^ *```", (TOP / page).read_text(), re.MULTILINE | re.DOTALL
    )
    return [textwrap.dedent(block) for block in found]


def build(directory):
    """Leaves dist/, last/ and helm there. It happens out here, since the guest has no network."""
    settings = subprocess.check_output([TOP / "lab/base-image"], text=True).split()
    environment = os.environ | dict(setting.split("=") for setting in settings)

    def sh(script):
        subprocess.run(["bash", "-ec", script], cwd=directory, env=environment, check=True)

    sh(f"git -C {TOP} ls-files -co --exclude-standard | tar -C {TOP} -cT - | tar -x")
    sh(blocks("docs/tutorial.md")[0].replace("REGISTRY", "localhost"))
    sh(f"mkdir last; git -C {TOP} archive {LAST_COMMIT} | tar -xC last")
    sh(f"last/scripts/image localhost/vfio-device-plugin:{LAST_VERSION} last/image.tar")
    # The vfs driver keeps a whole copy of each layer.
    sh(f"buildah rmi localhost/vfio-device-plugin:{{{__version__},{LAST_VERSION}}}")
    shutil.copy(shutil.which("helm"), directory)
