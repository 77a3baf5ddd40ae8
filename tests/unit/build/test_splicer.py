"""Wheels of every shape go through the splicer, and a plain gzip and tar reader gets them back."""

import base64
import csv
import gzip
import hashlib
import io
import posixpath
import struct
import tempfile
import zipfile
import zlib
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from imagebuild.build.splicer import InstallScheme, read_member, splice
from imagebuild.oci.manifests import digest_of
from imagebuild.oci.store import read_pieces
from imagebuild.oci.streams import CHUNK, inflated
from tests.support.layers import tar_files
from tests.support.wheels import make_wheel

PACKAGES = InstallScheme.for_python("3.12.7")
SITE = "opt/python/lib/python3.12/site-packages"
METADATA = {"p-1.dist-info/WHEEL": b"Wheel-Version: 1.0\n", "p-1.dist-info/RECORD": b""}
METHODS = [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


def layer_bytes(*wheels, destination=PACKAGES):
    """The layer, once it is seen to have the digests and sizes that the splicer reports."""
    own = wheels[0].with_name("own")
    with own.open("wb") as stream:
        made = splice({wheel.name: wheel for wheel in wheels}, destination, stream)
    data = b"".join(read_pieces(made.pieces, [own, *wheels]))
    tar = gzip.decompress(data)
    assert (made.gzip.digest, made.gzip.size) == (digest_of(data), len(data))
    assert (made.content.digest, made.content.size) == (digest_of(tar), len(tar))
    assert b"".join(inflated([data])) == tar
    return data


def spliced(*wheels, **options):
    return tar_files(layer_bytes(*wheels, **options))


def member(name, mode=0o100644, method=zipfile.ZIP_DEFLATED):
    entry = zipfile.ZipInfo(name)
    entry.external_attr, entry.compress_type = mode << 16, method
    return entry


def write_zip(folder, members, metadata=METADATA):
    wheel = Path(folder, "p-1-py3-none-any.whl")
    with zipfile.ZipFile(wheel, "w") as archive:
        for entry, data in [*members, *metadata.items()]:
            archive.writestr(entry, data)
    return wheel


_words = st.one_of(
    st.text(st.characters(categories=["L", "N", "Zs"]), min_size=1, max_size=12),
    st.sampled_from(["long" * 60, "模型", "a,b", 'a"b', "a\nb"]),
)
_paths = st.tuples(st.lists(_words, max_size=3), _words).map(
    lambda parts: "/".join([*parts[0], f"{parts[1]}.file"])
)
_contents = st.one_of(
    st.binary(max_size=600),
    st.sampled_from([0, 512, 65_023, 65_535, 65_536, 1_200_000]).map(lambda size: b"z" * size),
)
_members = st.tuples(_contents, st.sampled_from(METHODS), st.sampled_from([0, 0o600, 0o100750]))


@given(st.dictionaries(_paths, _members, max_size=6), st.booleans())
def test_any_wheel_comes_back(members, zip64):
    entries = [(member(p, mode, method), data) for p, (data, method, mode) in members.items()]
    with tempfile.TemporaryDirectory() as folder:
        # With a limit below nothing, every size and offset is written in zip64's fields.
        with mock.patch.object(zipfile, "ZIP64_LIMIT", -1 if zip64 else zipfile.ZIP64_LIMIT):
            wheel = write_zip(folder, entries)
        assert (b"PK\x06\x06" in wheel.read_bytes()) >= zip64
        files = spliced(wheel)

    found = {p: file for p, file in files.items() if p.endswith(".file")}
    assert found == {
        f"{SITE}/{path}": (0o755 if mode & 0o100 else 0o644, data)
        for path, (data, _, mode) in members.items()
    }
    assert all(files[posixpath.dirname(p)] == (0o755, None) for p in files if "/" in p)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 900), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_wheel_is_refused_or_gives_a_sound_layer(changes):
    entries = [(member(f"p/{method}", method=method), b"text " * 20) for method in METHODS]
    with tempfile.TemporaryDirectory() as folder:
        wheel = write_zip(folder, entries)
        data = bytearray(wheel.read_bytes())
        for position, value in changes:
            data[position % len(data)] = value
        wheel.write_bytes(data)
        try:
            files = spliced(wheel)
        except ValueError as error:
            files = {"opt": None}
            assert str(error).startswith(wheel.name)  # noqa: PT017
    assert {path.split("/")[0] for path in files} == {"opt"}


def test_the_digest_depends_on_the_wheel_alone(tmp_path):
    """If this has to change, so does store.FORMAT."""
    stored = [(member("p/数据.txt", method=zipfile.ZIP_STORED), b"data")]
    assert digest_of(layer_bytes(write_zip(tmp_path, stored))) == (
        "sha256:2346776a4310941e55fe91673bffa327981a3aa3e50feb5bf4e9112ffc6e858e"
    )


def test_deflated_bytes_are_neither_recompressed_nor_stored_again(tmp_path):
    content = b"".join(hashlib.sha256(b"%d" % n).hexdigest().encode() for n in range(40_000))
    wheel = make_wheel(tmp_path, "p", "1", {"p/large": content})
    with zipfile.ZipFile(wheel) as archive:
        size = archive.getinfo("p/large").compress_size
    start = 30 + len("p/large")

    assert wheel.read_bytes()[start : start + size] in layer_bytes(wheel)
    assert (tmp_path / "own").stat().st_size < size / 100


def test_data_folders_scripts_and_entry_points_are_installed_and_recorded(tmp_path):
    members = {
        "my_tool-1.data/scripts/tool": "#!python -u\nprint(1)\n",
        "my_tool-1.data/scripts/binary": b"\x7fELF",
        "my_tool-1.data/headers/tool.h": "h",
        "my_tool-1.data/data/share/tool.txt": "d",
        "my_tool-1.data/platlib/tool.py": "p",
    }
    wheel = make_wheel(tmp_path, "My.Tool", "1", members, entry_points={"pip": "tool:app.main"})
    files = spliced(wheel)

    assert files["opt/python/bin/tool"] == (0o755, b"#!/opt/python/bin/python\nprint(1)\n")
    assert files["opt/python/bin/binary"] == (0o755, b"\x7fELF")
    assert files["opt/python/include/site/python3.12/my-tool/tool.h"] == (0o644, b"h")
    assert files["opt/python/share/tool.txt"] == (0o644, b"d")
    assert files[f"{SITE}/tool.py"] == (0o644, b"p")
    mode, command = files["opt/python/bin/pip"]
    assert (mode, command.splitlines()[0]) == (0o755, b"#!/opt/python/bin/python")
    assert b"sys.exit(app.main())" in command
    assert files["opt/python/bin/pip3.12"] == (mode, command)

    record = f"{SITE}/my_tool-1.dist-info/RECORD"
    rows = csv.reader(io.StringIO(files[record][1].decode()))
    assert {posixpath.normpath(f"{SITE}/{path}"): rest for path, *rest in rows} == {
        path: ["", ""] if path == record else [record_hash(data), str(len(data))]
        for path, (_, data) in files.items()
        if data is not None
    }


def record_hash(data):
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def test_nvidia_wheels_share_a_folder_and_have_no_scripts(tmp_path):
    wheels = [
        make_wheel(
            tmp_path,
            name,
            "1",
            {
                "nvidia/__init__.py": name,
                f"nvidia/{name}/lib.so": "",
                f"{name}-1.data/scripts/s": "",
            },
            entry_points={name: "nvidia:main"},
        )
        for name in ("first", "second")
    ]
    files = spliced(*wheels, destination=InstallScheme.for_nvidia())

    assert files["opt/nvidia/nvidia/__init__.py"][1] == b"second"
    assert {"opt/nvidia/nvidia/first/lib.so", "opt/nvidia/nvidia/second/lib.so"} < set(files)
    assert not [path for path in files if "bin" in path.split("/") or "python" in path]


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ([member("../outside")], "leave its folder"),
        ([member("p/../../outside")], "leave its folder"),
        ([member("/etc/passwd")], "leave its folder"),
        ([member("p-1.data/data/../../etc/passwd")], "leave its folder"),
        ([member("p-1.data/data//etc/passwd")], "leave its folder"),
        ([member("p-1.data/elsewhere/file")], "specification does not have"),
        ([member("p-1.data/data/bin/.wh.python")], "delete a file"),
        ([member("p/.wh..wh..opq")], "delete a file"),
        ([member("p/link", 0o120777)], "is a link"),
        ([member("p/" + "n" * 256)], "too long"),
        ([member("p/a"), member("p/a/b")], "both a file and a folder"),
        ([member("p/a/b"), member("p/a")], "both a file and a folder"),
        ([member("p-1.data/data")], "both a file and a folder"),
        ([member("q-1.dist-info/WHEEL")], "2 .dist-info folders"),
    ],
)
def test_a_member_that_cannot_stand_in_a_layer_is_refused(tmp_path, entries, reason):
    with pytest.raises(ValueError, match=f"^p-1-py3-none-any.whl: .*{reason}"):
        spliced(write_zip(tmp_path, [(entry, b"x") for entry in entries]))


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("WHEEL", "Wheel-Version: 2.0\n", "only 1.x"),
        ("entry_points.txt", "[console_scripts]\n../../../bin/sh = p:main\n", "leave its folder"),
        ("entry_points.txt", "[console_scripts]\np = p:main; import os\n", "entry points"),
        ("entry_points.txt", "no section", "section"),
    ],
)
def test_bad_metadata_is_refused(tmp_path, name, text, reason):
    with pytest.raises(ValueError, match=reason):
        spliced(write_zip(tmp_path, [], METADATA | {f"p-1.dist-info/{name}": text}))


@pytest.mark.parametrize("fault", ["crc", "shorter", "longer", "cut", "trailing"])
def test_a_stream_that_is_not_what_the_directory_says_is_refused(tmp_path, fault):
    content = b"content " * 50
    stream = zlib.compress(content, wbits=-15)
    stream = {"cut": stream[:-2], "trailing": stream + b"\x1f"}.get(fault, stream)
    wheel = write_zip(tmp_path, [(member("p/file", method=zipfile.ZIP_STORED), stream)])
    data = bytearray(wheel.read_bytes())
    size = len(content) + {"shorter": 1, "longer": -1}.get(fault, 0)
    claims = (zipfile.ZIP_DEFLATED, zlib.crc32(content) ^ (fault == "crc"), len(stream), size)
    struct.pack_into("<H4xIII", data, data.index(b"PK\x01\x02") + 10, *claims)
    wheel.write_bytes(data)

    with pytest.raises(ValueError, match="'p/file' does not match its CRC and size"):
        spliced(wheel)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_member_is_read_in_small_pieces_however_well_it_compresses(tmp_path, method):
    wheel = write_zip(tmp_path, [(member("p/zeros", method=method), bytes(3 * CHUNK))])
    with wheel.open("rb") as stream:
        sizes = list(map(len, read_member(zipfile.ZipFile(stream).getinfo("p/zeros"), stream)))
    assert (max(sizes), sum(sizes)) == (CHUNK, 3 * CHUNK)
