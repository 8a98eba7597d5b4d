"""The remedies of `kubectl vfio` for a cluster that it cannot read, and for mistyped names."""

from http.server import BaseHTTPRequestHandler
from pathlib import Path

from tests.fleet import VFIONODES, address, install, pod_manifest
from tests.gateway import Gateway
from tests.kubectl import allow
from tests.remedies.kubectlvfio import NODE, doctor, join_with_gpu, refused, run_kubectl
from tests.remedies.table import Trouble, row
from tests.virtcontroller import VirtController

_BY_STATUS = "cli.kubectl.flags._remedy_for_status"
_DEFINITION = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/vfionodes.vfio.local"


def _outage(fleet, body):
    """A gateway that answers 503 with this body until the remedy is followed."""

    class Unavailable(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(503)
            self.end_headers()
            self.wfile.write(body)

    gateway = fleet.enter_context(Gateway(fleet.plane))
    working, gateway.RequestHandlerClass = gateway.RequestHandlerClass, Unavailable
    login = f"--kubeconfig={fleet.plane.kubeconfig_for('admin', gateway.url)}"

    def end_outage(_):
        gateway.RequestHandlerClass = working
        fleet.plane.kubectl(login, "get", "nodes")

    return refused(fleet, ["list", login], end_outage)


@row(
    _BY_STATUS,
    problem="cannot use the API server (no upstream)",
    remedy="check that `kubectl get nodes` works",
)
def gateway_that_cannot_reach_the_api_server(fleet):
    return _outage(fleet, b"no upstream")


@row(_BY_STATUS, problem="the API server said: etcd is electing a leader", remedy="try again")
def passing_failure_of_the_api_server(fleet):
    return _outage(fleet, b'{"message": "etcd is electing a leader"}')


@row(_BY_STATUS, problem="the API server said: Unauthorized", remedy="log in again")
def expired_login(fleet):
    kubeconfig = Path(fleet.plane.kubeconfig_for("expired"))
    fresh = Path(fleet.plane.kubeconfig).read_text()
    return refused(
        fleet, ["list", f"--kubeconfig={kubeconfig}"], lambda _: kubeconfig.write_text(fresh)
    )


@row(
    _BY_STATUS,
    problem='User "nina" cannot list resource "vfionodes"',
    remedy="ask for the chart's ClusterRole that ends in -viewer, -operator, -assigner, "
    "-custodian or -eraser",
)
def user_with_no_rights(fleet):
    return refused(fleet, ["list", "--as=nina"], lambda _: fleet.grant("nina", "viewer"))


@row(
    _BY_STATUS,
    problem="unable to parse requirement",
    remedy="correct what it objects to, since it would refuse the same command again",
)
def malformed_label_selector(fleet):
    return refused(fleet, ["list", "-l", "rack in a"], lambda _: ["list", "-l", "rack in (a)"])


@row(
    "fleet.advice.remedy_for_rights",
    problem="you may not list",
    remedy="ask for the chart's ClusterRole that ends in -viewer",
)
def user_who_may_read_only_the_reports(fleet, rig):
    join_with_gpu(fleet, rig)
    allow(fleet, "rita", ("vfio.local", "vfionodes"))
    return Trouble(doctor(fleet, "--as=rita"), lambda _: fleet.grant("rita", "viewer"))


@row(
    "fleet.reports._read_reports",
    problem="this cluster has no VFIONode resource",
    remedy="set `cluster.enabled: true` in the chart",
)
def chart_without_the_cluster_view(fleet):
    def put_back_if_missing():
        if not fleet.plane.http.get(VFIONODES).is_success:
            install(fleet.plane)

    fleet.callback(put_back_if_missing)  # the other tests need it, even if this one fails
    fleet.plane.api("DELETE", _DEFINITION)
    return refused(fleet, ["list"], lambda _: install(fleet.plane))


@row(
    "fleet.reports.kubevirt_or_why_not",
    problem="an entry of permittedHostDevices needs a resourceName",
    remedy="correct that with `kubectl edit`",
)
def malformed_settings_of_kubevirt(fleet):
    kubevirt = VirtController(fleet)
    nameless = {"pciHostDevices": [{"pciVendorSelector": "10de:2236"}]}
    kubevirt.make("KubeVirt", {"configuration": {"permittedHostDevices": nameless}})
    return Trouble(doctor(fleet), lambda _: kubevirt.permit("a.io/gpu"))


@row(
    "fleet.asking._no_report",
    problem="no node node1 reports its devices",
    remedy="name one that `kubectl get vfionodes` lists",
)
def mistyped_node(fleet, rig):
    join_with_gpu(fleet, rig)

    def quarantine_on(node):
        return ["quarantine", node, address(1), "--reason=fan"]

    def correct(remedy):
        assert NODE in run_kubectl(fleet, remedy, "get")
        return quarantine_on(NODE)

    return refused(fleet, quarantine_on("node1"), correct)


@row(
    "fleet.workloads._get_existing",
    problem="the namespace default has no pod dns",
    remedy="check the name, and give the namespace with -n",
)
def pod_of_another_namespace(fleet):
    fleet.plane.apply(pod_manifest("dns", "kube-system"))
    return refused(fleet, ["why", "dns"], lambda _: ["why", "dns", "-n", "kube-system"])
