import codecs
import json

import pytest
import yaml

from deviceplugin.config import schema, wrappers
from deviceplugin.config.errors import ConfigError
from deviceplugin.core.selection.resources import Config, Guard
from tests.support import CHART, TOP, config, resource

CLEAN = """\
resources:
  - name: a.io/gpu
    selectors:
      - {id: "10de:2236", class: "0300", device: "0072", address: "0000:01:00.0"}
"""
AS_JSON = {"id": "10de:2236", "class": "0300", "device": "0072", "address": "0000:01:00.0"}


def parse(text):
    return schema.parse(text if isinstance(text, bytes) else text.encode(), "f")


def problems(text):
    with pytest.raises(ConfigError) as failure:
        parse(text)
    return str(failure.value).split("\n")


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.replace('"', ""),
        CLEAN.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        f"---\n# mine\n{CLEAN}---\n",
        CLEAN.replace("10de:2236", " 0x10DE:0x2236 ")
        .replace("0000:01", "01")
        .replace("0300", "0x0300"),
        CLEAN.replace("0000:01", "00000000:01"),
        CLEAN.replace('"0300"', "[0300]"),
        CLEAN.replace('{id: "10de:2236",', '{<<: {id: "10de:2236"},'),
        json.dumps({"resources": [resource("a.io/gpu", AS_JSON)]}, indent="\t"),
        config(resource("a.io/gpu", AS_JSON)).replace("/", "\\/"),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(variant):
    assert parse(variant) == parse(CLEAN)
    assert parse(variant).resources[0].selectors == ({k: {v} for k, v in AS_JSON.items()},)


def test_all_mistakes_come_together_with_their_lines_and_values():
    assert problems("""\
resources:
  - name: gpu
    selector: []
  - name: a.io/x.y
    selectors:
      - id: 10de-2236
        id: 10de:2236
      - {}
      - address: 3b:00.8
  - name: a.io/X_Y
    selectors: [{class: 030}]
""") == [
        "f: line 2: a resource needs 'selectors'",
        "f: line 2: name 'gpu': a resource name needs a domain, as in example.com/gpu",
        "f: line 3: unknown key 'selector' in a resource; did you mean 'selectors'?",
        "f: line 6: id '10de-2236': expected vendor:device, such as 10de:2236",
        "f: line 7: the key 'id' is repeated in a selector",
        "f: line 8: an empty selector would match every device; give it a key",
        "f: line 9: address '3b:00.8': expected a PCI address such as 0000:3b:00.0",
        "f: line 10: 'a.io/X_Y' and 'a.io/x.y' both give PCI_RESOURCE_A_IO_X_Y",
        "f: line 11: class '030': expected 2, 4 or 6 hex digits, such as 0300",
    ]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
ANY = {"vendor": "10de"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "the file is empty"),
        ("# nothing\n", "the file is empty"),
        ("resources:\n", "must be a mapping"),
        ("{}", "'resources' is missing"),
        ("resources: [\n", "line 2: not valid YAML"),
        ("resources:\n\t- name: a.io/x\n", r"in '\t- name: a.io/x'"),
        ("resources:\n  - name:\xa0a.io/x\n    unit: group\n", "line 2 has a no-break space"),
        (b"resources: \xff", "not valid YAML"),
        (CLEAN + "---\n" + CLEAN, "a second document"),
        ("[" * 100_000, "nesting"),
        ("[" * 40 + "]" * 40, "nesting is deeper than the limit of 32"),
        (BOMB, "once aliases are expanded"),
        (f"a: &a {'x' * 65536}\nresources: [{'*a,' * 99_000}]", "4 MiB of text, once aliases"),
        (
            f"resources: [{{name: a.io/x, selectors: [&s {{vfIndex: 0-4095}}{', *s' * 1000}]}}]",
            "300000 values, once ranges and aliases",
        ),
        ("resources: &a [*a]", "once aliases are expanded"),
        (config(resource("kubernetes.io/gpu", ANY)), "reserves"),
        (config(resource("A.io/gpu", ANY)), "lower-case DNS name"),
        (config(resource("a.io/" + "x" * 64, ANY)), "1 to 63"),
        (config(resource("a.io/x", ANY), resource("a.io/x", ANY)), "is repeated"),
        (config(resource("a.io/x", {"id": []})), "empty list"),
        (config(resource("a.io/x", {"vfIndex": "7-2"})), "rising ranges"),
        (config(resource("a.io/x", ANY, {"mdevType": "T4"})), "mixes PCI and mdev"),
        (config(resource("a.io/x", ANY, unit="function", handoffGuard=False)), "splitting a group"),
        (config(resource("a.io/x", ANY, api="dra", handoffGuard=False)), "use `pods`"),
        (config(resource("a.io/10g", ANY, cdi=True)), "begin with a letter"),
        (config(resource("a.io/x", ANY, handoffGuard="maybe")), "one of true, pods, false"),
        (config(resource("a.io/x", ANY, partitions=["01:00.0"])), "list of addresses"),
        (config(resource("a.io/x", ANY, prepare={"vfs": {"eth0": "many"}})), "whole number"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_a_mistake_is_named(text, cause):
    (problem,) = problems(text)
    assert cause in problem


@pytest.mark.parametrize("command", ["list", "serve"])
def test_a_bad_or_oversized_file_exits_with_2(rig, command):
    rig.configure(CLEAN + "#" * (1 << 20))
    result = rig.run(command)
    assert (result.returncode, result.stdout) == (2, "")
    assert "larger than the limit of 1 MiB" in result.stderr


def test_the_default_guard_yields_to_a_resources_own():
    text = config(resource("a.io/x", ANY), resource("a.io/y", ANY, handoffGuard="Off"))
    resources = schema.parse(text.encode(), "f", Guard.PODS).resources
    assert [each.guard for each in resources] == [Guard.PODS, Guard.OFF]


@pytest.mark.parametrize(
    "path", sorted(TOP.glob("examples/config-*.yaml")), ids=lambda path: path.name
)
def test_the_examples_load(path):
    assert schema.load(str(path)).resources


def test_a_values_file_and_the_charts_manifests_are_configurations_too():
    plain = schema.load(str(TOP / "examples/values.yaml"))
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    values |= yaml.safe_load((TOP / "examples/values.yaml").read_text())
    assert schema.parse(b"USER-SUPPLIED VALUES:\n" + yaml.dump(values).encode(), "f") == plain
    assert schema.load(str(TOP / "deploy/daemonset.yaml")) == plain
    guarded = schema.parse(yaml.dump({**values, "handoffGuard": "pods"}).encode(), "f")
    assert guarded.guards == {Guard.PODS}
    assert schema.parse(b"{serveAll: true, resources: []}", "f") == Config(serve_all=True)
    listed = json.loads((CHART / "values.schema.json").read_text())["properties"]
    assert {"resources", *wrappers.CHART_KEYS} == set(listed)
