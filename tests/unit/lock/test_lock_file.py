import json
import re
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagebuild.lock.lockfile import format_lock, parse_lock, read_lock
from imagebuild.model.cell import SourcePackage
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.finding import Cause, Finding, Severity
from imagebuild.model.locked import Inputs, Lock, LockedFile, LockedImage, LockedSource
from imagebuild.model.stack import GpuCode, Stack

WHEEL = LockedFile("six", "1.0", "six-1.0-py3-none-any.whl", "a" * 64, 10)
SDIST = LockedFile("ops", "2", "ops-2.tar.gz", "b" * 64, 20)
CONDA = LockedFile("python", "3.12.1", "linux-64/python-3.12.1-0.conda", "c" * 64, 3, "conda-forge")
CODE = GpuCode(("80", "90a"), ("90",))
IMAGE = LockedImage(
    id="one",
    stack=Stack("torch", "2.8.0", "12.8", "12.8.1", "9.1", None, "3.12.1", ("nccl",), CODE, "525"),
    base_digest=None,
    python=(CONDA,),
    wheels=(WHEEL, replace(WHEEL, sha256="d" * 64, source="paddle-cu126")),
    clients=(WHEEL,),
    overrides=("six",),
    compiler=(CONDA,),
    sources=(LockedSource(SourcePackage("ops", cuda=False), "2", SDIST, (WHEEL,)),),
)
LOCK = Lock(
    images={"one": IMAGE, "two": replace(IMAGE, id="two")},
    dropped={"three": (Finding(Cause.NO_SOURCE, Severity.ERROR, "None.", "Wait."),)},
    inputs=dict.fromkeys(["one", "two", "three"], Inputs("1" * 16, "2" * 16, "3" * 16)),
    bases={"debian:12-slim": f"sha256:{'e' * 64}"},
)
TEXT = format_lock(LOCK)


def test_a_lock_survives_its_file_however_it_is_saved():
    assert parse_lock(TEXT.encode()) == LOCK
    for encoding in ("utf-8-sig", "utf-16"):
        assert parse_lock(TEXT.replace("\n", "\r\n").encode(encoding)) == LOCK


@pytest.mark.parametrize("sees", [None, (), ("six",)])
def test_what_a_build_sees_survives_the_file(sees):
    image = replace(IMAGE, sources=(replace(IMAGE.sources[0], sees=sees),))
    lock = parse_lock(format_lock(replace(LOCK, images={"one": image})).encode())
    assert lock.images["one"].sources[0].sees == sees


def test_a_lock_of_format_1_opens_whole_and_its_cells_stay_marked():
    lock = parse_lock(TEXT.replace('"version": 2', '"version": 1').encode())
    assert replace(lock, inputs=LOCK.inputs) == LOCK
    assert lock.inputs == {id_: replace(each, format=1) for id_, each in LOCK.inputs.items()}
    assert parse_lock(format_lock(lock).encode()) == lock


def test_each_file_is_stored_once_and_order_does_not_matter():
    assert TEXT.count(WHEEL.sha256) == 1
    assert format_lock(replace(LOCK, images=dict(reversed(LOCK.images.items())))) == TEXT


def test_a_file_that_changed_under_its_name_is_refused():
    changed = replace(IMAGE, wheels=(replace(WHEEL, sha256="f" * 64),))
    with pytest.raises(FailedError, match="another hash"):
        format_lock(replace(LOCK, images={"one": IMAGE, "two": changed}))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1 is not valid JSON"),
        (TEXT[:500], "is not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "the top level"),
        (f"<<<<<<< HEAD\n{TEXT}", "merge conflict"),
        (TEXT.replace('"pypi/ops-2.tar.gz": ', '"pypi/ops-3.tar.gz": '), "which `files` lacks"),
        (TEXT.replace("paddle-cu126", "elsewhere"), "not a file of a known source"),
        (TEXT.replace("linux-64/", "../"), "not a valid filename"),
        (TEXT.replace("a" * 64, "a" * 63), "not a valid sha256"),
        (TEXT.replace('"version": 2', '"version": 3'), "has format 3.*reads format 2"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, cause):
    (tmp_path / "matrix.lock").write_text(text)
    with pytest.raises(InputError, match=rf"matrix\.lock .*{cause}"):
        read_lock(tmp_path / "matrix.lock")


@pytest.mark.parametrize("extra", ["\n", " --no-deps", "$(id)", "/../x", '"'])
def test_no_value_that_reaches_a_dockerfile_can_hold_more_than_a_word(extra):
    text = format_lock(replace(LOCK, dropped={}))
    for value in set(re.findall(r'"[^"]*"', text)) - {'"one"', '"two"', '"debian:12-slim"'}:
        edited = text.replace(value, json.dumps(json.loads(value) + extra))
        with pytest.raises(ValueError, match=r"."):
            parse_lock(edited.encode())


@given(st.integers(0, len(TEXT)), st.integers(0, 30), st.binary(max_size=8))
def test_any_damage_is_at_worst_a_value_error(start, length, noise):
    data = TEXT.encode()
    with suppress(ValueError):
        assert parse_lock(data[:start] + noise + data[start + length :]).images
