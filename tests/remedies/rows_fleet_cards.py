"""The remedies of `kubectl vfio` and the controller for cards that are on demand."""

import time

from tests.fleet import VFIONODES
from tests.kubectl import invoke, succeeds
from tests.ondemand import NIC, OTHER_NIC, VF, WHOLE
from tests.remedies.kubectlvfio import NODE, doctor, refused, run_in_pod, run_ours
from tests.remedies.table import Trouble, row

TRY = f"`kubectl vfio assign {NODE} {NIC} --try`"


@row(
    "fleet.trials.not_tried",
    problem="nobody has tried",
    remedy=f"while that card is idle, run {TRY}",
)
def model_that_nobody_has_tried(fleet, demand):
    demand.node(NODE, NIC)
    return Trouble(doctor(fleet), lambda remedy: run_ours(fleet, remedy))


@row(
    "fleet.trials.not_tried", problem="the last trial of 4 VFs", remedy=f"mend that, and run {TRY}"
)
def model_that_has_failed_its_trial(fleet, demand):
    node = demand.node(NODE, NIC)
    node.kernel.vf_answers[4] = "Cannot allocate memory"
    invoke(fleet, "assign", NODE, NIC, "--try")

    def mend(remedy):
        node.kernel.vf_answers.clear()
        run_ours(fleet, remedy)

    return Trouble(doctor(fleet), mend)


@row(
    "fleet.trials._stopped",
    problem="the controller changes no more cards of the model",
    remedy="find the cause, and then run `kubectl vfio assign NODE CARD --try` on one of them",
)
def model_on_which_two_changes_have_failed(fleet, demand):
    node = demand.node(NODE, NIC, OTHER_NIC)
    node.kernel.vf_answers[4] = "Cannot allocate memory"
    for card in NIC, OTHER_NIC:
        succeeds(fleet, "assign", NODE, card, VF)

    def mend(remedy):
        node.kernel.vf_answers.clear()
        run_ours(fleet, remedy.replace("NODE CARD", f"{NODE} {NIC}"))

    return Trouble(doctor(fleet), mend)


@row(
    "core.assignments.assignmentreasons.chosen_by_person",
    problem=f"{NIC} was assigned by admin",
    remedy=f"to leave it to the controller, run `vfio-device-plugin assign {NIC} --clear`",
)
def controller_asks_for_a_persons_card(fleet, demand):
    node = demand.node(NODE, NIC)
    succeeds(fleet, "assign", NODE, NIC, WHOLE)
    demand.until(lambda: node.cards()[NIC]["state"] == "ready")

    def ask_as_the_controller():
        version, expires = str(node.cards()[NIC]["version"]), time.time() + 60
        error = demand.request(node, NIC, resource=VF, pod="vm", version=version, expires=expires)
        return error or ""

    return Trouble(ask_as_the_controller, lambda remedy: run_in_pod(node.rig, remedy))


@row("cli.kubectl.cards.assign", problem="is older than 0.4.0", remedy="upgrade it first")
def node_whose_plugin_knows_no_assignments(fleet, demand):
    node = demand.node(NODE, NIC)
    node.rig.kill()
    fleet.plane.merge(f"{VFIONODES}/{NODE}/status", {"status": {"cards": None}})
    return refused(fleet, ["assign", NODE, NIC, VF], lambda _: fleet.serve(node.rig))
