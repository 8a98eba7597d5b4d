"""Hosts that people have reported, each kept as a snapshot with what we are to make of it.

A host is a folder in tests/data/hosts. It has `snapshot.tar.gz`, `expected.json`, and `config.yaml`
if the reporter had one. `scripts/add-host` runs this module to make such a folder.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import click

HOSTS = Path(__file__).parent / "data/hosts"
# These name a state. The words for people are left out, so that a better sentence fails no test.
_DEVICE_FIELDS = "resource", "healthy", "cause", "driver", "iommuGroup"


def conclusions(folder):
    """What `list --all` and `doctor` make of the host in that folder."""
    devices = _ask(folder, "list", "--all")["devices"]
    findings = _ask(folder, "doctor")["findings"]
    return {
        "devices": {each["id"]: {key: each[key] for key in _DEVICE_FIELDS} for each in devices},
        "findings": sorted(
            f"{each['severity']} {each['check']} {each['device'] or 'host'}" for each in findings
        ),
    }


def _ask(folder, *arguments):
    options = ["-o", "json", f"--host-root={folder / 'snapshot.tar.gz'}"]
    if (config := folder / "config.yaml").exists():
        options.append(f"--config={config}")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("VFIO_DP_")}
    command = [sys.executable, "-m", "deviceplugin", *arguments, *options]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if not result.stdout:  # `doctor` exits with 1 if it has found a fault, and that is an answer
        raise click.ClickException(result.stderr.strip().removeprefix("Error: "))
    return json.loads(result.stdout)


def add(folder, snapshot, config=None):
    """Makes a host's folder, with today's conclusions as the expected ones."""
    if folder.exists():
        raise click.ClickException(f"{folder} exists; choose another name, or remove it")
    folder.mkdir(parents=True)
    try:
        shutil.copyfile(snapshot, folder / "snapshot.tar.gz")
        if config:
            shutil.copyfile(config, folder / "config.yaml")
        (folder / "expected.json").write_text(json.dumps(conclusions(folder), indent=2) + "\n")
    except BaseException:
        shutil.rmtree(folder)
        raise


@click.command()
@click.argument("name")
@click.argument("snapshot", type=click.Path(exists=True, dir_okay=False))
@click.argument("config", type=click.Path(exists=True, dir_okay=False), required=False)
def main(name, snapshot, config):
    """Add a reported host to the tests, under NAME."""
    if not name.replace("-", "").isalnum():
        raise click.BadParameter("expected letters, digits and '-'", param_hint="NAME")
    add(HOSTS / name, snapshot, config)
    click.echo(f"Wrote {HOSTS / name}. Check its expected.json, and correct what is wrong there.")


if __name__ == "__main__":
    main(prog_name="scripts/add-host")
