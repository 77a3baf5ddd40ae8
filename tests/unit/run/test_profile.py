import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagebuild.engine.interface import GpuRoute
from imagebuild.model.errors import InputError
from imagebuild.run.diagnosis import diagnose
from imagebuild.run.host import Host, HostEngine, HostGpu
from imagebuild.run.profile import parse_profile, read_profile

HOST = Host(
    gpus=(HostGpu(0, "NVIDIA H800 显卡", "9.0"),),
    driver="535.104.05",
    memlock=-1,
    infiniband=("/dev/infiniband/uverbs0",),
    engine=HostEngine("podman", "5.8.2", gpu_route=GpuRoute.CDI, memlock=65536),
)
TEXT = json.dumps(HOST.as_profile(), indent=2, ensure_ascii=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_as_people_save_it(tmp_path, encoding):
    (tmp_path / "host.json").write_text(TEXT, encoding=encoding, newline="\r\n")

    assert read_profile(tmp_path / "host.json") == HOST


def test_a_profile_in_a_legacy_encoding_is_refused_with_the_line(tmp_path):
    (tmp_path / "host.json").write_text(TEXT, encoding="gbk")
    line = TEXT[: TEXT.index("显卡")].count("\n") + 1

    with pytest.raises(InputError, match=f"host.json:{line}: .* not UTF-8"):
        read_profile(tmp_path / "host.json")


def test_numbers_are_read_as_typed():
    text = (
        '{"format": 1, "driver": 550.90, "gpus": [{"index": 0, "name": "A", "capability": 12.0}]}'
    )

    assert parse_profile(text) == Host((HostGpu(0, "A", "12.0"),), "550.90")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1 is not JSON"),
        ("warning: a note\n" + TEXT, "line 1 is not JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "no `format`"),
        (TEXT.replace('"format": 1', '"format": 2'), "its format is 2"),
        (TEXT.replace('"driver"', '"Driver"'), "did you mean 'driver'"),
        (TEXT.replace('"memory"', '"driver"'), "given twice"),
        (TEXT.replace("535.104.05", "latest"), "not a version"),
        (TEXT.replace('"9.0"', '"90"'), "not a number such as 9.0"),
        (TEXT.replace('"podman"', '"rm"'), "engine.name"),
        (TEXT.replace("/dev/infiniband/uverbs0", "/dev/sda"), "not an InfiniBand device"),
        ('{"format": 1}', "gpus: field required"),
        (TEXT.replace('"capability"', '"capabilty"'), "did you mean 'capability'"),
        (TEXT.replace('"rootless"', '"rootles"'), "did you mean 'rootless'"),
        (TEXT.replace('"memory": null', '"memory": -1'), "memory: input should be greater"),
        (TEXT.replace("65536", str(2**63)), "engine.memlock: input should be less"),
    ],
    ids=range(16),
)
def test_a_bad_profile_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "host.json").write_text(text)

    with pytest.raises(InputError, match=cause):
        read_profile(tmp_path / "host.json")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("name"), inner),
    max_leaves=3,
)


@given(st.sampled_from(list(HOST.as_profile())), VALUES)
def test_any_value_is_refused_or_usable(key, value):
    host = HOST
    with suppress(ValueError):
        host = parse_profile(json.dumps(HOST.as_profile() | {key: value}))

    assert all(topic.summary for topic in diagnose(host))
