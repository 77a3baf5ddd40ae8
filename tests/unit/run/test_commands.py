import shlex
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagebuild.engine.interface import GpuRoute
from imagebuild.launchers.launch import Mount, parse_mount, parse_port
from imagebuild.model.claims import from_labels, to_labels
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.sizes import GIB, MIB
from imagebuild.run.command import RunCommand, engine_arguments, with_chosen_gpus
from imagebuild.run.host import Host, HostEngine, HostGpu
from imagebuild.run.options import (
    Caller,
    RunOptions,
    needs_from_labels,
    parse_gpu_ids,
    sized_to_host,
)
from tests.support.hosts import OLD

HOST = Host((HostGpu(0, "A", "9.0"), HostGpu(1, "B", "7.0")), memory=16 * GIB)
DOCKER = HostEngine("docker", gpu_route=GpuRoute.HOOK)


def start(needs=None, request=None, host=HOST, engine=DOCKER):
    """The command as one line, and the warnings."""
    said = []
    begin = RunCommand(
        "i:1", needs or RuntimeNeeds(), request or RunOptions(), host, engine, said.append
    )
    return shlex.join(begin.arguments()), " ".join(said)


@pytest.mark.parametrize(
    ("engine", "ids", "expected"),
    [
        (DOCKER, (), "--gpus all"),
        (DOCKER, ("0", "1"), "--gpus '\"device=0,1\"'"),
        (replace(DOCKER, gpu_route=GpuRoute.CDI), (), "--device nvidia.com/gpu=all"),
        (HostEngine("podman", gpu_route=GpuRoute.CDI), ("1",), "--device nvidia.com/gpu=1"),
        (HostEngine("apptainer"), ("1",), "APPTAINERENV_CUDA_VISIBLE_DEVICES=1 apptainer run"),
    ],
)
def test_each_route_spells_gpus_its_own_way(engine, ids, expected):
    assert expected in start(request=RunOptions(gpu_ids=ids), engine=engine)[0]


def test_a_gpu_that_the_engine_cannot_give_is_never_dropped_in_silence():
    line, said = start(engine=HostEngine("docker"))

    assert "--gpus" not in line
    assert "Container Toolkit" in said
    with pytest.raises(FailedError):
        start(RuntimeNeeds(gpus="required"), engine=HostEngine("docker"))


@pytest.mark.parametrize(
    ("wanted", "ceiling", "granted"),
    [(-1, -1, -1), (-1, 8 * MIB, 8 * MIB), (MIB, 8 * MIB, MIB), (GIB, MIB, MIB), (MIB, -1, MIB)],
)
def test_memlock_is_the_most_allowed(wanted, ceiling, granted):
    line, said = start(RuntimeNeeds(memlock=wanted), engine=replace(DOCKER, memlock=ceiling))

    assert f"memlock={granted} " in line
    assert bool(said) == (granted != wanted)


def test_infiniband_comes_when_the_host_has_it():
    host = replace(HOST, infiniband=("/dev/infiniband/uverbs0",))

    assert "--device /dev/infiniband/uverbs0 --cap-add IPC_LOCK" in start(host=host)[0]
    assert "IPC_LOCK" not in start(RuntimeNeeds(infiniband="none"), host=host)[0]
    with pytest.raises(FailedError):
        start(RuntimeNeeds(infiniband="required"))


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        (DOCKER, "--user 1000:100 --group-add 44 "),
        (replace(DOCKER, rootless=True), "--user 0:0 "),
        (HostEngine("podman", rootless=True, keep_id=True), "--userns keep-id "),
        (HostEngine("podman", rootless=True), "--user 0:0 "),
    ],
)
def test_files_belong_to_the_caller(engine, expected):
    caller = Caller(1000, 100, (44, 100), "ada", has_terminal=False)

    assert expected in shlex.join(
        engine_arguments("i", RuntimeNeeds(), RunOptions(), engine, caller, ())
    )


LABEL_VALUES = st.sampled_from(["host", "required", "0", "-1", "9t", "--privileged", "8g -v /:/h"])


@given(st.dictionaries(st.sampled_from(list(to_labels(OLD))), LABEL_VALUES | st.text(), max_size=2))
def test_labels_change_only_sizes(changes):
    def flags(claims):
        needs = sized_to_host(needs_from_labels(claims, HOST.memory), HOST.memory)
        assert 64 * MIB <= needs.shm_size <= HOST.memory
        return [word for word in start(needs)[0].split() if word.startswith("-")]

    claims = OLD
    with suppress(InputError):
        claims = from_labels(to_labels(OLD) | changes)

    assert flags(claims) == flags(OLD)


def test_only_the_chosen_gpus_are_judged():
    assert with_chosen_gpus(HOST, parse_gpu_ids("1")).gpus == HOST.gpus[1:]
    with pytest.raises(InputError, match="no GPU 2"):
        with_chosen_gpus(HOST, parse_gpu_ids("0, 2"))
    with pytest.raises(InputError):
        parse_gpu_ids("0 --privileged")


def test_mounts_and_ports():
    assert parse_mount("/a:b c:/数据:ro") == Mount("/a:b c", "/数据", read_only=True)
    assert parse_mount("/data:ro") == Mount("/data", "/data", read_only=True)
    assert (parse_port("8888"), parse_port("80:8080")) == ("127.0.0.1:8888:8888", "80:8080")
    with pytest.raises(InputError):
        parse_mount("/a:relative")


@pytest.mark.parametrize("options", ["ro,z", "Z", "RO", "readonly", "rw,rshared", "z:ro"])
def test_an_engines_mount_options_never_become_part_of_the_path(options):
    with pytest.raises(InputError, match="takes :ro or :rw"):
        parse_mount(f"/data:/data:{options}")


def test_a_mounts_source_has_no_dots(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    assert parse_mount("../data:/a:zoo") == Mount(f"{tmp_path.parent}/data", "/a:zoo")
