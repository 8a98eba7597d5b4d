"""Input past a limit is refused, and never ends `serve`."""

import json

import pytest

from tests.support import GPUS, config, flat, logged, report, resource, start

A = "0000:01:00.0"
GPU = resource(GPUS, {"id": "10de:2236"})


def test_nesting_through_aliases_does_not_end_serve(rig, host):
    host.add(A, group=1)
    rig.configure(config(GPU))
    start(rig)
    chain, inner = [], "{id: '10de:2236'}"
    for link in range(40):
        chain.append(f"  a{link}: &a{link} {'{<<: ' * 29}{inner}{'}' * 29}")
        inner = f"*a{link}"
    rig.configure(
        "\n".join(["global:", *chain, f"resources: [{{name: a.io/b, selectors: [{inner}]}}]"])
    )
    logged(rig, "aliases included")
    assert rig.kubelet.health(GPUS) == {A: True}


@pytest.mark.parametrize(
    ("declared", "said"),
    [
        ({**GPU, "nodes": "[" * 200_000}, "at most 253 characters"),
        (resource(GPUS, {"address": [f"{n:04x}:*" for n in range(60_000)]}), "different globs"),
    ],
    ids=["a long pattern", "many globs"],
)
def test_globs(rig, declared, said):
    rig.configure(config(declared))
    result = rig.run("list")
    assert result.returncode == 2 and said in flat(result.stderr)


def test_a_database_of_names_with_no_end(rig, host):
    host.add(A, group=1)
    result = rig.run("init", "--nvidia-names", "--pci-ids=/dev/zero")
    assert result.returncode and "larger than the limit" in flat(result.stderr)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_emoji_as_json_escapes_it(rig, host, encoding):
    host.add(A, group=1)
    notes = {"podAnnotations": {"a": "\U0001f680 \\\U0001f680 \\ud83d\\ude80"}}
    rig.config_file.write_text(json.dumps({"resources": [GPU], **notes}), encoding)
    assert report(rig)[A]["resource"] == GPUS
