"""Each host that somebody has reported is still read as its `expected.json` says."""

import json

import click
import pytest

from tests import reported
from tests.support import config, resource

FOLDERS = sorted(reported.HOSTS.iterdir())


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_reported_host_gives_the_expected_answers(folder):
    assert reported.conclusions(folder) == json.loads((folder / "expected.json").read_text())


def test_a_new_report_is_kept_with_its_configuration(rig, host, tmp_path):
    gpu = host.add("01:00.0", group=1)
    host.add("01:00.1", "10de:1aef", group=1, driver="snd_hda_intel", pci_class="040300")
    rig.configure(config(resource("a.io/gpu", {"id": "10de:2236"})))
    rig.run("snapshot", snapshot := str(tmp_path / "node.tar.gz"))
    reported.add(tmp_path / "new", snapshot, rig.config_file)
    expected = json.loads((tmp_path / "new/expected.json").read_text())
    assert expected["devices"][gpu]["resource"] == "a.io/gpu"
    assert expected["devices"][gpu]["cause"] == "blocked"
    assert f"fault blocked {gpu}" in expected["findings"]


def test_a_file_that_is_no_snapshot_leaves_nothing_behind(tmp_path):
    (tmp_path / "notes.txt").write_text("not an archive")
    with pytest.raises(click.ClickException, match="not a usable snapshot"):
        reported.add(tmp_path / "new", tmp_path / "notes.txt")
    assert not (tmp_path / "new").exists()
