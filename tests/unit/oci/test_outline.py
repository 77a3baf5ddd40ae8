"""A new layer follows the image's links, keeps its folders, and has nothing of the run in it."""

import io
import tarfile

import pytest

from imagebuild.build.files import copied_entries
from imagebuild.model.errors import InputError
from imagebuild.model.recipe import ContextFile
from imagebuild.model.steps import CopyFiles
from imagebuild.oci.changes import entries_in
from imagebuild.oci.outline import outline_of
from imagebuild.oci.store import Store
from imagebuild.oci.tars import Entry, tar_of


def folder(path, mode=0o755, uid=0):
    return Entry(path, tarfile.DIRTYPE, mode, uid)


def link(path, target):
    return Entry(path, tarfile.SYMTYPE, 0o777, target=target)


def file(path):
    return Entry(path, tarfile.REGTYPE, 0o644)


@pytest.fixture
def outline(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    store = Store(None)

    def of(*layers):
        return outline_of([store.keep_tar(tar_of(entries)) for entries in layers], store)

    return of


def test_files_follow_links_and_folders_keep_their_modes_and_owners(outline):
    below = outline(
        [folder("tmp", 0o1777), folder("usr"), folder("usr/bin"), link("bin", "usr/bin")],
        [folder("home"), folder("home/app", 0o700, 1000), link("usr/bin/here", "/home/./app")],
    )
    placed = below.place([folder("tmp"), file("tmp/a"), file("bin/b"), file("bin/here/new/c")])

    assert placed == [
        *(folder("home"), folder("home/app", 0o700, 1000)),
        *(folder("home/app/new"), file("home/app/new/c")),
        *(folder("tmp", 0o1777), file("tmp/a")),
        *(folder("usr"), folder("usr/bin"), file("usr/bin/b")),
    ]


def test_what_a_later_layer_removes_or_replaces_is_gone(outline):
    below = outline(
        [*map(folder, ("a", "a/x", "b", "b/x", "c", "c/x")), link("d", "a"), link("loop", "loop")],
        [file(".wh.a"), file("b/.wh..wh..opq"), link("c", "b"), folder("d")],
    )
    assert (set(below.folders), set(below.links)) == ({"b", "d"}, {"c", "loop"})
    assert below.resolve("/../loop") == "loop"


def test_two_runs_that_change_the_same_give_the_same_bytes(outline):
    below = outline([folder("etc"), folder("tmp", 0o1777)])

    def layer(names, mtime):
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as archive:
            first, second = (tarfile.TarInfo(f"./etc/{name}") for name in names)
            first.size, first.mtime, first.uname = 2, mtime, f"user{mtime}"
            second.type, second.linkname = tarfile.LNKTYPE, first.name
            touched = tarfile.TarInfo("tmp")
            touched.type, touched.mode = tarfile.DIRTYPE, 0o1777
            archive.addfile(first, io.BytesIO(b"hi"))
            archive.addfile(second)
            if mtime == 1:
                archive.addfile(touched)
        with tarfile.open(fileobj=io.BytesIO(packed.getvalue())) as archive:
            return b"".join(tar_of(below.complete(entries_in(archive))))

    assert layer("ab", 1) == layer("ba", 2)
    with tarfile.open(fileobj=io.BytesIO(layer("ba", 1))) as archive:
        assert [(each.name, each.linkname) for each in archive] == [
            *(("etc", ""), ("etc/a", ""), ("etc/b", "etc/a"))
        ]
        assert archive.extractfile("etc/b").read() == b"hi"


def test_a_users_file_goes_into_a_folder_and_is_never_a_deletion(outline):
    below, context = outline([folder("opt")]), {"files/1": ContextFile(b"text")}

    def paths(destination, name="notes.txt"):
        step = CopyFiles((("files/1", destination),), (name,))
        return [entry.path for entry in copied_entries(step, context, below)]

    assert (paths("/opt"), paths("/opt/other")) == (["opt/notes.txt"], ["opt/other"])
    with pytest.raises(InputError, match="marks a deletion"):
        paths("/opt", ".wh.python")
