"""What a claim asks for in the lab, and what the driver has published there."""

V1 = "resource.k8s.io/v1"
OWN_CLAIM = {"resourceClaimTemplateName": "own"}


def request(numa_node, name="card"):
    near = f'device.attributes["resource.kubernetes.io"].numaNode == {numa_node}'
    wanted = {
        "deviceClassName": "example-com-edu.vfio.local",
        "selectors": [{"cel": {"expression": near}}],
    }
    return {"name": name, "exactly": wanted}


def slices(cluster):
    found = cluster.api("GET", f"/apis/{V1}/resourceslices")["items"]
    return [each for each in found if each["spec"]["driver"] == "vfio.local"]


def published(cluster):
    return [device["name"] for each in slices(cluster) for device in each["spec"]["devices"]]
