"""Whatever `doctor` calls a fault of a device has a metric, an alert and a place on the dashboard.

The rows of `tests/remedies/` build the hosts. A real `serve` is scraped on each, and promtool runs
the chart's alerts and the dashboard's queries over that scrape.

When you add a check that finds faults, or a `Cause`, name a row for it in one of the tables here.
"""

import ast
import inspect
import json
import subprocess
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families

from deviceplugin.core.reasons import Cause
from deviceplugin.sim.rig import until
from tests.remedies import rows_holders
from tests.remedies.table import command, doctor
from tests.remedies.test_remedies import ROWS
from tests.support import (
    CHART,
    GPUS,
    TOP,
    config,
    free_address,
    get,
    refusal,
    resource,
    run_pod,
    start,
)
from tests.tenants import A

BY_CHECK = {
    "declaration.differences": ("prepare", "only_gpu_that_prepare_refuses"),
    "declaration.selector_findings": ("usb-selector", "usb_serial_alone"),
    "declaration._missed_selector": ("other-model", "another_model_at_the_address"),
    "devicechecks._framebuffer": ("framebuffer", "framebuffer_in_the_cards_memory"),
    "fabricchecks.examine": ("nvlink", "fabric_manager_has_restarted_under_a_vm"),
    "hostchecks._vanished_devices": ("gone", "usb_device_unplugged_under_a_vm"),
    "hostchecks._refused_at_gate": ("gate", "pod_that_the_gate_has_refused"),
    "hostchecks._pending_changes": ("prepare", "gpu_that_prepare_has_given_up_on"),
    "losses.examine": ("lost", "usb_device_replugged_under_a_vm"),
    "retentionchecks._never_erasable": ("erase", "erase_policy_for_a_drive_with_no_serial"),
    "retentionchecks._erase_would_fail": ("erase", "dual_port_drive_in_an_erase_pool"),
    "retentionchecks._failed_erases": ("failed-erase", "failed_erase_under_a_quarantine"),
    "tenantchecks._waiting_strangers": ("stranger", "vm_that_waits_at_anothers_drive"),
    "retentionchecks._erase_cut_short": ("erase", "erase_whose_command_was_killed"),
    "retentionchecks._kept_for_another": ("retain-for", "retain_for_that_is_a_mistake"),
}
"""For each function that finds a device's fault: the finding's code, and a row that has it."""
QUOTES_CAUSES = "devicechecks._unavailable"
BY_CAUSE = {
    Cause.NO_IOMMU: "card_that_the_iommu_leaves_out",
    Cause.NOT_BOUND: "only_gpu_of_a_resource",
    Cause.UNSUPPORTED: "selected_hub",
    Cause.GONE: "usb_device_that_is_gone",
    Cause.UNREADABLE: "card_that_cannot_be_read",
    Cause.UNRESPONSIVE: "card_that_hangs",
    Cause.BLOCKED: "member_that_is_not_pci",
    Cause.NO_NODE: "group_without_its_node",
    Cause.FAULT: "card_with_a_fatal_error",
    Cause.OTHER_PLUGIN: "device_that_another_plugin_offers",
    Cause.IN_USE: "unauthorized_usb_device",
    Cause.UNIDENTIFIED: "drive_on_vfio",
    Cause.UNKNOWN_DATA: "new_nvme_drive",
    Cause.FAILED_ERASE: "drive_that_has_no_method_of_erasing",
    Cause.FAILED_CHANGE: "card_that_cannot_go_back",
}
"""A row for each cause that `QUOTES_CAUSES` reports as a fault."""
OTHER_CAUSES = {
    # These are somebody's intention, and at most a warning.
    *(Cause.NOT_SELECTED, Cause.COMPANION, Cause.QUARANTINED, Cause.HELD, Cause.OWNED),
    *(Cause.DRAINING, Cause.RETAINED, Cause.ERASING),
    # These are about a request or a file.
    *(Cause.BAD_REQUEST, Cause.UNWRITABLE),
}
FAULT_PANELS = "Devices with a fault", "Faults"
_BUILDERS = {row.name: row.build for row in ROWS}


def _builder(build):
    """Adds a host that no row has as it is needed here."""
    _BUILDERS[build.__name__] = build
    return build


@_builder
def pod_that_the_gate_has_refused(rig):
    _BUILDERS["force_deleted_pod_that_lives_on"](rig)
    plugin = rig.plugin(rows_holders.GPUS)
    refusal(plugin.pre_start, list(plugin.health), 2)


@_builder
def gpu_that_prepare_has_given_up_on(rig, stepped, watch):
    _BUILDERS["only_gpu_that_prepare_refuses"](rig, stepped)
    watch()
    until(lambda: "`prepare` cannot go on" in doctor(rig)())


@_builder
def failed_erase_under_a_quarantine(rig, drives):
    _BUILDERS["drive_that_has_no_method_of_erasing"](rig, drives)
    command(rig, "quarantine", A, "--reason=worn")


def _finds_fault_of_device(function):
    """Whether the function names `FAULT`, and makes a finding that has a `device`."""
    nodes = list(ast.walk(function))
    if not any(
        isinstance(node, ast.Name | ast.Attribute) and _name(node) == "FAULT" for node in nodes
    ):
        return False
    position_of_device = {"Finding": 4, "quote": 2}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        position = position_of_device.get(_name(call.func))
        has_keyword = any(keyword.arg == "device" for keyword in call.keywords)
        if position and (len(call.args) > position or has_keyword):
            return True
    return False


def _name(node):
    return ast.unparse(node).rpartition(".")[2]


def test_every_fault_of_a_device_is_in_the_tables():
    in_source = {
        f"{file.stem}.{function.name}"
        for file in (TOP / "deviceplugin/doctor").glob("*.py")
        for function in ast.walk(ast.parse(file.read_text()))
        if isinstance(function, ast.FunctionDef) and _finds_fault_of_device(function)
    }
    assert in_source == {*BY_CHECK, QUOTES_CAUSES}
    assert set(Cause) == {*BY_CAUSE, *OTHER_CAUSES}


def _scrape(address):
    try:
        _status, text = get(address, "/metrics")
    except OSError:  # `serve` is still starting
        return []
    families = text_string_to_metric_families(text)
    return [each for family in families for each in family.samples if "vfio_dp" in each.name]


def _in_metric(samples):
    faults = (each.labels for each in samples if each.name == "vfio_dp_device_fault")
    return {(labels["address"], labels["cause"]) for labels in faults}


def _in_doctor(rig):
    found = json.loads(command(rig, "doctor", "-o", "json").stdout)["findings"]
    faults = (finding for finding in found if finding["severity"] == "fault")
    return {(device, finding["check"]) for finding in faults for device in finding["devices"]}


def _query(title):
    """The query of one of the dashboard's panels, for all nodes and resources."""
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    (query,) = [panel["targets"][0]["expr"] for panel in panels if panel["title"] == title]
    return query.replace("$node", ".*").replace("$resource", ".*")


def _assert_all_find_something(queries, samples, directory):
    """Runs the queries once the node has shown these samples for twenty minutes."""
    series = []
    for sample in samples:
        labels = (f"{key}={json.dumps(value)}" for key, value in sample.labels.items())
        name = f'{sample.name}{{node="one", {", ".join(labels)}}}'
        series.append({"series": name, "values": f"{sample.value:f}x20"})
    one = [{"labels": "{}", "value": 1}]
    checks = [
        {"expr": f"count({query}) > bool 0", "eval_time": "20m", "exp_samples": one}
        for query in queries
    ]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    file = directory / "alerts-test.json"
    file.write_text(json.dumps({"rule_files": [str(CHART / "files/alerts.yaml")], "tests": [test]}))
    result = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def _alert(device, code):
    if code == Cause.UNRESPONSIVE:
        return (
            f'ALERTS{{alertstate="firing", alertname="VfioCardUnresponsive", address="{device}"}}'
        )
    if code == "stranger":
        return f'ALERTS{{alertstate="firing", alertname="VfioStrangerAtDrive", address="{device}"}}'
    return f'ALERTS{{alertstate="firing", cause="{code}"}}'


@pytest.mark.parametrize(("code", "row_name"), [*BY_CHECK.values(), *BY_CAUSE.items()])
def test_the_fault_has_a_metric_an_alert_and_a_panel(code, row_name, request, monkeypatch):
    build = _BUILDERS[row_name]
    fixtures = {name: request.getfixturevalue(name) for name in inspect.signature(build).parameters}
    rig = fixtures.get("sick_rig") or request.getfixturevalue("rig")
    address = free_address()
    monkeypatch.setattr(rig, "serve", partial(rig.serve, f"--metrics-address={address}"))
    build(**fixtures)
    if not rig.process:
        rig.serve()

    def scrape_that_agrees_with_doctor():
        samples, faults = _scrape(address), _in_doctor(rig)
        has_the_fault = code in {check for _device, check in faults}
        # Where `prepare` is to bind a device, `doctor` has the planner's words for it alone.
        unsaid = {(device, Cause.NOT_BOUND) for device, check in faults if check == "prepare"}
        return has_the_fault and _in_metric(samples) - unsaid == faults and samples

    samples = until(scrape_that_agrees_with_doctor, pause=0.1)
    device = min(device for device, check in _in_metric(samples) if check == code)
    tile, table = map(_query, FAULT_PANELS)
    row = f'label_replace(label_replace(vector(1), "address", "{device}", "", ""), '
    row += f'"cause", "{code}", "", "")'
    queries = [_alert(device, code), f"({tile}) > 0", f"({table}) and on (address, cause) {row}"]
    _assert_all_find_something(queries, samples, rig.directory)


def test_a_gpu_that_was_never_bound_alerts_like_one_that_is_unbound_later(rig, host):
    never, later = host.add("01:00.0", group=1, driver="nouveau"), host.add("02:00.0", group=2)
    rig.configure(config(resource(GPUS, {"id": "10de:2236"})))
    address = free_address()
    start(rig, GPUS, f"--metrics-address={address}")
    assert _in_metric(_scrape(address)) == {(never, "not-bound")}
    host.bind(later, "nouveau")
    until(lambda: len(_in_metric(_scrape(address))) == 2)
    queries = [
        'vfio_dp_unhealthy_devices{cause="not-bound"} == 2',
        'count(ALERTS{alertstate="firing", cause="not-bound"}) == 1',
    ]
    _assert_all_find_something(queries, _scrape(address), rig.directory)


def test_the_dashboard_shows_a_gpu_that_is_dead_under_its_vm(rig, host):
    gpu = host.add("01:00.0", group=1)
    host.add("02:00.0", group=2)
    address = free_address()
    start(rig, GPUS, f"--metrics-address={address}", "--rescan-interval=0.2")
    run_pod(rig, "vm", {GPUS: [gpu]})
    tile = _query(FAULT_PANELS[0])
    _assert_all_find_something([f"({tile}) == 0"], _scrape(address), rig.directory)
    host.set(gpu, "aer_dev_fatal", "TOTAL_ERR_FATAL 1")
    until(lambda: _in_metric(_scrape(address)))
    not_free = _query("Devices that are not free")
    of_the_vm = 'vfio_dp_device_fault{cause="fault", pod_name="name-of-vm"}'
    queries = [f"({tile}) == 1", f"({not_free}) and on (address, cause, pod_name) {of_the_vm}"]
    _assert_all_find_something(queries, _scrape(address), rig.directory)
