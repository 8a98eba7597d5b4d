"""The remedies for a command that cannot go by the configuration that `serve` has stored."""

from tests.remedies.table import Trouble, command, output_of, row
from tests.support import config, resource, start

CARD = "0000:01:00.0"
GPU = resource("a.io/gpu", {"address": CARD}, prepare=True)


def _file_of_serve(rig):
    """A configuration that the rig's commands are not told of."""
    file = rig.directory / "in-the-pod.yaml"
    file.write_text(config(GPU))
    return file


@row(
    "cli.prepare._check_may_follow_serve",
    problem="`serve` is not running, so the configuration that it last had may be out of date",
    remedy="give --config",
)
def prepare_after_serve_has_stopped(rig, stepped):
    rig.host.add(CARD, group=1, driver="nouveau")
    file = _file_of_serve(rig)
    start(rig, "a.io/gpu", f"--config={file}")
    rig.kill()
    typed = ["prepare"]

    def follow(_remedy):
        typed.append(f"--config={file}")
        assert command(rig, *typed).exit_code == 0
        assert rig.host.driver(CARD) == "vfio-pci"

    return Trouble(look=lambda: output_of(rig, *typed)(), follow=follow)


@row(
    "cli.options._what_serve_runs_with",
    problem="going by no configuration, since cannot read the state file",
    remedy="Give one with --config",
)
def stored_configuration_is_damaged(rig):
    rig.host.add(CARD, group=1)
    rig.state_dir.mkdir()
    (rig.state_dir / "last-config.json").write_text("{")
    typed = ["list"]

    def follow(_remedy):
        typed.append(f"--config={_file_of_serve(rig)}")
        assert "a.io/gpu" in command(rig, *typed).stdout

    return Trouble(look=lambda: output_of(rig, *typed)(), follow=follow)
