import io
import os
import tarfile

from imagebuild.oci.tars import tree_tar


def write_tree(root, names, time):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
        (root / name).chmod(0o755 if name.startswith("bin") else 0o664)
        os.utime(root / name, (time, time))
    (root / "lib64").symlink_to("./lib")
    return b"".join(tree_tar(root))


def test_a_tree_gives_the_same_tar_whatever_its_order_and_times(tmp_path):
    names = ["bin/python", "lib/a", "lib/b"]
    tar = write_tree(tmp_path / "one", names, 1)

    assert write_tree(tmp_path / "other", names[::-1], 2) == tar
    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        assert [(e.name, e.mode, e.linkname, e.uid) for e in archive] == [
            ("bin", 0o755, "", 0),
            ("bin/python", 0o755, "", 0),
            ("lib", 0o755, "", 0),
            ("lib/a", 0o664, "", 0),
            ("lib/b", 0o664, "", 0),
            ("lib64", 0o777, "./lib", 0),
        ]
