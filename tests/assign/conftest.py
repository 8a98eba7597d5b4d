import pytest

from tests.ondemand import add_l40s, add_nic, declare, gpu_resources, nic_resources


@pytest.fixture
def nic(rig, stepped):
    add_nic(rig, stepped)
    declare(rig, *nic_resources())
    yield
    assert not stepped.crashes


@pytest.fixture
def l40s(rig, stepped):
    add_l40s(rig, stepped)
    declare(rig, *gpu_resources())
    yield
    assert not stepped.crashes
