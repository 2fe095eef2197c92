"""The names of hardware to compile for."""

import types

import pytest

from maxtext.errors import UserError
from maxtext.runtime import hardware, topology


@pytest.mark.parametrize(
    ("name", "shape", "wrap"),
    [
        ("v5e-1", "v5e:1x1", (False, False, False)),
        ("v6e-128", "v6e:8x16", (False, True, False)),
        ("v5e-256", "v5e:16x16", (True, True, False)),
        ("v5p-8", "v5p:2x2x1", (False, False, False)),
        ("v4-64", "v4:2x4x4", (False, False, False)),
        ("v5p-384", "v5p:4x4x12", (True, True, True)),
        ("v5p-12288", "v5p:16x16x24", (True, True, True)),
        ("tpu7x-2", "tpu7x:1x1x1", (False, False, False)),
        ("tpu7x-8", "tpu7x:2x2x1", (False, False, False)),
        ("tpu7x-13824", "tpu7x:12x24x24", (True, True, True)),
    ],
)
def test_libtpu_is_asked_for_the_slice_that_the_cloud_gives(name, shape, wrap, monkeypatch):
    def describe(name, platform, **options):
        return types.SimpleNamespace(devices=(name, options["wrap"], options["num_slices"]))

    monkeypatch.setattr(hardware.topologies, "get_topology_desc", describe)
    monkeypatch.setattr(hardware.os, "environ", {"TPU_LIBRARY_PATH": "absent"})
    assert hardware.compile_only_devices(name, 2) == (shape, wrap, 2)


def test_a3_is_a_host_of_h100s():
    assert topology.parse("a3", slices=4) == topology.Topology("h100", 8)


@pytest.mark.parametrize("name", ["v5e-2", "v6e-512", "v5p-4", "v4-2", "v5p-192", "tpu7x-9", "a4"])
def test_a_slice_that_does_not_exist_is_refused(name):
    with pytest.raises(UserError, match=r"compile_topology=.* give"):
        topology.parse(name)
