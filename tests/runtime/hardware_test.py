import pytest

from maxtext.runtime import hardware


@pytest.mark.parametrize(
    ("kind", "peak", "gibibytes"),
    [
        ("TPU v5 lite", 197, 15),
        ("TPU v5", 459, 95),
        ("TPU v6 lite", 918, 31),
        ("TPU7x", 1153, 94),
        ("NVIDIA GB200", 2500, 184),
        ("NVIDIA B200", 2250, 179),
        ("NVIDIA GH200 480GB", 989, 95),
        ("NVIDIA H200 NVL", 835, 140),
        ("NVIDIA H100 80GB HBM3", 989, 79),
        ("NVIDIA A100-SXM4-80GB", 312, 80),
        ("NVIDIA A100-PCIE-40GB", 312, 40),
        ("NVIDIA A10", 125, 22),
        ("NVIDIA L40S", 362, 45),
        ("NVIDIA L4", 121, 22),
        ("NVIDIA GeForce RTX 4090", 165.2, 24),
    ],
)
def test_a_chip_is_not_taken_for_one_whose_name_is_part_of_its_own(kind, peak, gibibytes):
    chip = hardware.chip(kind)
    assert (chip.peak_tflops, chip.memory // hardware.GIB) == (peak, gibibytes)


@pytest.mark.parametrize(
    "kind",
    [
        "cpu",
        "NVIDIA A10G",
        "NVIDIA L40",
        "NVIDIA RTX A1000",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb",
    ],
)
def test_a_similar_name_is_unknown(kind):
    assert hardware.chip(kind) is None
