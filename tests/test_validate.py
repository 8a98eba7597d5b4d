"""`validate` agrees with Helm."""

import json
import textwrap

import pytest

from tests.support import config, flat, helm, resource

GPU = 'resources:\n- name: a.io/x\n  selectors: [{id: "10de:2236"}]\n'
VALUES = [
    GPU,
    GPU + "prepare: {wacth: true}",
    GPU + "prepare: {restore: true}",
    GPU + "prepare: {watch: yes, restore: on}",
    GPU + "prepare: {watch: 'true'}",
    GPU + "  prepare: true",
    GPU + "  prepare: {}",
    GPU + "  prepare: false",
    GPU + "  prepare: true\nprepare: {external: true}",
    GPU + "  nodeSelector: {a: b}",
    GPU + "  nodeSelector: {a: b}\ncluster: {enabled: true}",
    GPU + "  nodeSelector: {a: y}\ncluster: {enabled: true}",
    GPU
    + "  nodeSelector: {a: b}\n  prepare: true\ncluster: {enabled: true}\nprepare: {enabled: y}",
    GPU + "  handoffGuard: true\nhandoffGuard: pods",
    GPU + "updateStrategy: {rollingUpdate: {maxSurge: 1}}",
    GPU + "updateStrategy: {rollingUpdate: {maxSurge: 0%}}",
    GPU + "rescanInterval: 0.5\nmetrics: {port: 0x100}\nnodeSelector: null",
    GPU + "rescanInterval: 0",
    GPU + "metrics: {port: 0100000}",  # octal, and so a port
    GPU + "metrics: {port: 0100008}",  # not octal, and so too high
    GPU + "rescanInterval: _1",
    GPU + "rescanInterval: 1e-100",
    GPU + "  exclude: [{serial: 1e100}]",
    GPU + "  exclude: [{serial: 1e400}, {serial: 0xFFFFFFFFFFFFFFFFF}, {serial: _1}]",
    GPU + "  exclude: [{serial: 12345678901234567890123}]",
    GPU + "  exclude: [{numaNode: 01}, {numaNode: 08}]",
    GPU + "  exclude: [{class: 0300}]",
    GPU + "  exclude: [{device: 1e04}]",
    GPU + "  exclude:\n  - address: 0000:01:00.0\n  - vendor: 10de",
    GPU + "  exclude: {vendor: 10de}",
    "resources: []",
    "serveAll: true",
    "serveAll: true\nprepare: {watch: true}",
]


@pytest.mark.parametrize("values", VALUES)
def test_it_accepts_what_the_chart_accepts(rig, values):
    ours, theirs = rig.run("validate", typed=values), helm(values)
    assert ours.returncode == 2 * bool(theirs.returncode), ours.stderr + theirs.stderr


@pytest.mark.parametrize(
    ("typed", "rendered"),
    [("exclude: [{vgpuType: 0557}]", "vgpuType: 367"), ("expect: 010", "expect: 8")],
)
def test_a_number_that_helm_would_turn_into_another_is_refused(rig, typed, rendered):
    values = f"{GPU}  {typed}"
    assert rendered in helm(values).stdout
    result = rig.run("validate", typed=values)
    assert result.returncode == 2
    assert "line 4: Helm reads" in flat(result.stderr)
    assert f"octal number {rendered.split()[1]}" in flat(result.stderr)


def wrapped(values):
    inner = textwrap.indent(values, " " * 10)
    other = "kind: HelmRelease\nspec: {values: {resources: {limits: {}}}}\n---\n"
    return [
        f"{other}kind: HelmRelease\nspec:\n  values:\n{inner}",
        f"kind: Application\nspec:\n  source:\n    helm:\n      valuesObject:\n{inner}",
        f"kind: Application\nspec:\n  sources:\n  - helm:\n      values: |\n{inner}",
    ]


@pytest.mark.parametrize("wrapper", range(3))
def test_inside_a_helm_release_or_an_application(rig, wrapper):
    assert "It serves a.io/x" in rig.run("validate", typed=wrapped(GPU)[wrapper]).stdout
    result = rig.run("validate", typed=wrapped(GPU + "prepare: {wacth: true}")[wrapper])
    assert result.returncode == 2 and "'wacth' was unexpected" in result.stderr


def test_a_file_that_is_not_for_the_chart(rig):
    assert rig.run("validate", "--config=-", typed=GPU + "  prepare: true").returncode == 0


@pytest.mark.parametrize(
    ("first", "later", "said"),
    [
        ({"vendor": "10de"}, {"id": "10de:2236", "numaNode": 0}, "a.io/first comes first"),
        ({"id": "10de:2236", "numaNode": 0}, {"id": "10de:2236"}, ""),
        ({"serial": ["A", "B"]}, {"serial": ["B", "C"]}, "both name the serial b"),
    ],
)
def test_a_selector_that_is_shadowed_and_a_serial_under_two_names(rig, first, later, said):
    both = config(resource("a.io/first", first), resource("a.io/later", later))
    result = rig.run("validate", typed=both)
    assert result.returncode == 0 and said in flat(result.stderr)
    assert bool(said) == bool(result.stderr)


def test_an_import_that_leaves_all_out_does_not_call_the_file_empty(rig):
    entry = {"pciVendorSelector": "10de:2236", "resourceName": "a.io/x", "disabled": True}
    spec = {"configuration": {"permittedHostDevices": {"pciHostDevices": [entry]}}}
    said = rig.run(
        "init", "--from-kubevirt=-", typed=json.dumps({"kind": "KubeVirt", "spec": spec})
    )
    assert "it is disabled" in said.stderr and "permits no" not in flat(said.stderr)
