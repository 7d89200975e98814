import pytest

from kh_jax.devices.machines import machines


@pytest.mark.parametrize(
    ("name", "hosts", "chips_per_host", "topology", "accelerator_type"),
    [
        ("v5e-1", 1, 1, "1x1", "v5litepod-1"),
        ("v5e-8", 1, 8, "2x4", "v5litepod-8"),
        ("v5litepod-16", 4, 4, "4x4", "v5litepod-16"),
        ("v6e-256", 64, 4, "16x16", "v6e-256"),
        ("v4-16", 2, 4, "2x2x2", "v4-16"),
        ("v5p-128", 16, 4, "4x4x4", "v5p-128"),
        ("a100-2", 1, 2, "", ""),
        ("H100-24", 3, 8, "", ""),
    ],
)
def test_names_become_hosts(name, hosts, chips_per_host, topology, accelerator_type):
    layout = machines(name)
    assert (layout.hosts, layout.chips_per_host) == (hosts, chips_per_host)
    assert (layout.topology, layout.accelerator_type) == (topology, accelerator_type)
