import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagebuild.run.host import Host, HostGpu, fabric_states, list_gpus, parse_listing
from imagebuild.run.search import findings_on
from tests.support.hosts import H800, NEW, V100, with_nvidia_smi, write_program


def test_a_listing():
    listing = parse_listing("WARNING: infoROM is corrupted at gpu 0000:07:00.0\r\n" + V100)

    assert listing.gpus == tuple(HostGpu(n, "Tesla V100-SXM2-32GB", "7.0") for n in range(2))
    assert (listing.driver, listing.driver_problem) == ("535.104.05", None)


@pytest.mark.parametrize("ending", ["", ", [N/A]", ", [Unknown Error]"])
def test_a_missing_capability(ending):
    assert parse_listing(f"3, A, B, 551.23{ending}").gpus == (HostGpu(3, "A, B"),)


def test_a_complaint():
    text = "Failed to initialize NVML: Driver/library version mismatch"

    assert parse_listing(f"\n{text}\nNVML library version: 535.129\n").driver_problem == text


@given(st.text() | st.lists(st.sampled_from([*H800[:40], "535.1", "9.0", ", ", "٣"])).map("".join))
def test_junk_raises_nothing(text):
    listing = parse_listing(text)

    assert bool(listing.gpus) != bool(listing.driver_problem)
    findings_on(Host(listing.gpus, listing.driver), NEW.stack)


def test_an_old_driver_is_asked_less_and_its_card_known_by_name(tmp_path, monkeypatch):
    old = """#!/bin/sh
    case $1 in *compute_cap) echo 'Field "compute_cap" is not a valid field to query.'; exit 2; esac
    echo '0, Tesla V100-PCIE-16GB, 470.57.02'
    """
    monkeypatch.setenv("PATH", write_program(tmp_path, "nvidia-smi", old)["PATH"])

    listing = list_gpus()

    causes = {
        finding.cause for finding in findings_on(Host(listing.gpus, listing.driver), NEW.stack)
    }
    assert causes == {"driver-too-old", "gpu-arch-unsupported"}


def test_the_fabric_state(tmp_path, monkeypatch):
    details = "GPU 0\n    Fabric\n        State     : In Progress\n        Status    : N/A\n"
    monkeypatch.setenv("PATH", with_nvidia_smi(tmp_path, H800, details)["PATH"])

    assert fabric_states() == {"In Progress"}
