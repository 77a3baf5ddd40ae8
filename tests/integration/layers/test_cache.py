"""Layers are the same from any cache, and a cache survives damage and company."""

import gzip
import pickle
import random
import subprocess
import sys

import pytest

from imagebuild.build.stack import LayerMaker
from imagebuild.fetch.downloads import fetch_file
from imagebuild.model.errors import FailedError
from imagebuild.model.steps import LayerKind
from imagebuild.oci.manifests import digest_of
from imagebuild.oci.store import Store
from imagebuild.site.settings import Site
from tests.support.backends import backends_on
from tests.support.index import serve_index
from tests.support.layers import layer_of
from tests.support.wheels import make_wheel

ANOTHER_PROCESS = """
import os, pickle, sys
from tests.integration.layers.test_cache import digests
os.umask(0o077)
print(*digests(*pickle.loads(bytes.fromhex(sys.argv[1]))))
"""


@pytest.fixture
def index(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with serve_index(tmp_path / "wheels", pass_on=False) as index:
        yield index


@pytest.fixture
def site(index):
    return Site(python_index=index.url.rstrip("/"))


@pytest.fixture
def layers(index):
    library = {"nvidia/lib.so": random.Random(0).randbytes(2_000_000)}
    tools = [make_wheel(index.folder, n, "1", entry_points={n: f"{n}:main"}) for n in "ab"]
    return [
        layer_of(make_wheel(index.folder, "nvidia-lib", "1", library), kind=LayerKind.NVIDIA),
        layer_of(*tools),
    ]


def made(layers, site, python="3.12"):
    with backends_on(None, site) as backends:
        backend = backends.default()
        with LayerMaker(backend.store, backend.sandbox, site, None) as maker:
            coming = [maker.start(layer, python) for layer in layers]
            results = [layer.result() for layer in coming]
    for layer in results:
        data = b"".join(backend.store.blob(layer).read())
        assert (digest_of(data), digest_of(gzip.decompress(data))) == (layer.digest, layer.diff_id)
    return results


def digests(layers, site, python="3.12"):
    return [layer.digest for layer in made(layers, site, python)]


def test_two_processes_share_an_empty_cache_and_agree_with_another(
    layers, site, index, tmp_path, monkeypatch
):
    command = [sys.executable, "-c", ANOTHER_PROCESS, pickle.dumps((layers, site)).hex()]
    both = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    printed = [process.communicate()[0].split() for process in both]
    downloads = [len(index.downloads(file.filename)) for layer in layers for file in layer.files]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another cache"))
    assert printed == [digests(layers, site)] * 2
    assert downloads == [1, 1, 1]


def test_every_python_shares_the_nvidia_layers_only(layers, site):
    first, second = digests(layers, site, "3.12"), digests(layers, site, "3.11")
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, False]


@pytest.mark.parametrize("fault", ["truncated", "corrupt", "missing"])
@pytest.mark.parametrize("victim", ["wheel", "own file", "all records"])
def test_damage_is_noticed_and_mended(layers, site, fault, victim):
    before = made(layers, site)
    own = Store(None).path_of(before[0].own_file)
    files = {
        "wheel": [fetch_file(layers[0].files[0], site)],
        "own file": [own],
        "all records": list(own.parent.with_name("names").iterdir()),
    }
    for file in files[victim]:
        data = file.read_bytes()
        file.unlink()
        if fault != "missing":
            file.write_bytes(data[:40] + (b"\xff" * 9 + data[49:]) * (fault == "corrupt"))

    assert digests(layers, site) == [layer.digest for layer in before]


def test_a_refused_wheel_is_named_and_leaves_nothing(index, site, tmp_path):
    wheel = make_wheel(index.folder, "sly", "1", {"../../../../../etc/profile": "x"})
    with pytest.raises(FailedError, match=f"{wheel.name}: .* would leave its folder"):
        made([layer_of(wheel)], site)
    assert not list(tmp_path.glob("cache/imagebuild/layers/.imagebuild-*"))
