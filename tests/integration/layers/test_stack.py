"""Stacks go into, and images come out of, real engines of each kind."""

import gzip
import hashlib
import json
import random
import secrets
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from imagebuild.layers.pipeline import Foundation, making_layers, spliced_stack
from imagebuild.layers.transfer import CannotSpliceError, Feeder, cached_image, exported_image

from imagebuild.build.buildkit import site_buildx
from imagebuild.engine.buildx import BuildRequest
from imagebuild.engine.client import Engine
from imagebuild.model.claims import MADE_LABEL
from imagebuild.model.errors import FailedError, NetworkError
from imagebuild.model.steps import LayerKind
from imagebuild.oci import store
from imagebuild.site.settings import Site
from imagebuild.sources.downloads import fetch_file
from tests.support.engines import running_engine
from tests.support.index import serve_index
from tests.support.layers import image_files, import_files, layer_of, recipe_of
from tests.support.tools import conda_program
from tests.support.wheels import make_wheel

LIBRARY = "opt/nvidia/nvidia/blas/libblas.so"
MODULE = "opt/python/lib/python3.12/site-packages/frame/__init__.py"
KINDS = {
    "classic": {"release": "20"},
    "classic-out-of-reach": {"release": "20", "isolated": True},
    "containerd": {"release": "28"},
}


@pytest.fixture(scope="module", params=KINDS)
def daemon(request):
    with running_engine(**KINDS[request.param]) as running:
        yield running, request.param


@dataclass
class Bench:
    engine: Engine
    kind: str
    site: Site
    folder: Path
    index: object
    system: str
    library: bytes

    def recipe(self, code="first"):
        nvidia = make_wheel(
            self.index.folder, "blas", "1", {"nvidia/blas/libblas.so": self.library}
        )
        frame = make_wheel(self.index.folder, "frame", f"1+{code}", {"frame/__init__.py": code})
        return recipe_of(layer_of(nvidia, kind=LayerKind.NVIDIA), layer_of(frame))

    def stack(self, recipe, **options):
        below = Foundation.of(cached_image(self.engine, self.system))
        return spliced_stack(recipe, lambda: below, self.engine, self.site, notify=print, **options)

    def build(self, recipe, tag="final:1", **options):
        context = self.folder / secrets.token_hex(4)
        context.mkdir()
        (context / "note").write_text("on top")
        (context / "Dockerfile").write_text("ARG STACK\nFROM ${STACK} AS final\nCOPY note /\n")
        with self.stack(recipe, **options) as stack:
            request = BuildRequest(
                context,
                "final",
                "linux/amd64",
                {"STACK": stack},
                {"name": tag, MADE_LABEL: "final"},
            )
            digests = site_buildx(self.site, None, print).build(request, print)
        image_id = next(filter(self.engine.find_image, digests))
        if tag:
            self.engine.tag(image_id, tag)
        return image_id

    def export(self, image_id):
        """The config and the blobs, once all are seen to be what they claim."""
        image = exported_image(self.engine, image_id, self.site)
        diff_ids = json.loads(image.config)["rootfs"]["diff_ids"]
        for blob, diff_id in zip(image.layers, diff_ids, strict=True):
            data = b"".join(blob.read())
            assert (sha256(data), len(data)) == (blob.digest, blob.size)
            assert sha256(gzip.decompress(data)) == diff_id
        assert tuple(diff_ids) == self.engine.find_image(image_id).diff_ids
        return image

    def names(self):
        images = self.engine.api.images(all=True)
        names = (n for i in images for n in (i["RepoTags"] or []) + (i["RepoDigests"] or []))
        return {name.split("@")[0].split(":")[0] for name in names} - {"<none>"}


@pytest.fixture
def bench(daemon, tmp_path, monkeypatch):
    running, kind = daemon
    plugins = tmp_path / "docker/cli-plugins"
    plugins.mkdir(parents=True)
    (plugins / "docker-buildx").symlink_to(conda_program("docker-buildx") / "bin/docker-buildx")
    variables = {"XDG_CACHE_HOME": tmp_path / "cache", "DOCKER_CONFIG": plugins.parent}
    for name, value in (running.env | variables).items():
        monkeypatch.setenv(name, str(value))
    engine = running.connect()
    (tmp_path / "wheels").mkdir()
    system = import_files(engine, "system:1", {"system": tmp_path.name.encode()})
    library = random.Random(tmp_path.name).randbytes(300_000)
    with serve_index(tmp_path / "wheels", pass_on=False) as index:
        site = Site(python_index=index.url.rstrip("/"))
        yield Bench(engine, kind, site, tmp_path, index, system, library)
    for image in engine.api.images():
        engine.api.remove_image(image["Id"], force=True)


def sha256(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def test_an_image_on_the_stack_outlives_it_and_exports_with_the_spliced_blobs(bench, monkeypatch):
    early = []
    image_id = bench.build(bench.recipe(), on_layer=early.append)
    if bench.kind != "classic-out-of-reach":
        monkeypatch.setattr(bench.engine.api, "get_image", None)  # a save would copy every layer
    exported = bench.export(image_id)

    assert bench.names() == {"system", "final"}
    files = image_files(bench.engine, "final:1")
    assert files[LIBRARY] == (0o755, bench.library)
    assert (files[MODULE], files["note"][1]) == ((0o644, b"first"), b"on top")
    assert {layer.digest for layer in early} == {blob.digest for blob in exported.layers[:-1]}
    assert bench.export(image_id) == exported
    if not bench.engine.has_containerd_store:
        assert sha256(exported.config) == image_id


def test_layers_that_arrive_one_by_one_are_each_read_once(bench, monkeypatch):
    recipe = bench.recipe()
    with making_layers(recipe.layers, "3.12", bench.site) as coming:
        made = [layer.result() for layer in coming]
    read = []
    monkeypatch.setattr(
        store, "fetch_file", lambda file, site: read.append(file) or fetch_file(file, site)
    )
    monkeypatch.setattr("imagebuild.layers.pipeline._STEP", 0)

    bench.build(recipe)

    assert sorted(read, key=str) == sorted((layer.wheels[0] for layer in made), key=str)
    files = image_files(bench.engine, "final:1")
    assert (files[LIBRARY][1], files[MODULE][1]) == (bench.library, b"first")


def test_a_layer_that_the_engine_has_is_not_read_again(bench):
    bench.build(bench.recipe("first"))
    recipe = bench.recipe("second")
    shared = recipe.layers[0].files[0]
    shutil.rmtree(bench.folder / "cache/imagebuild/downloads" / shared.sha256)

    bench.build(recipe, "final:2")

    assert len(bench.index.downloads(shared.filename)) == 1
    files = image_files(bench.engine, "final:2")
    assert (files[LIBRARY][1], files[MODULE][1]) == (bench.library, b"second")


def test_an_untagged_image_survives_its_export_from_an_empty_cache(bench):
    image_id = bench.build(bench.recipe(), tag=None)
    with_cache = bench.export(image_id)
    shutil.rmtree(bench.folder / "cache")

    assert bench.export(image_id).config == with_cache.config
    assert bench.engine.find_image(image_id)


def test_threads_build_at_once(bench):
    recipes = {f"final:{code}": bench.recipe(code) for code in ("a", "b")}
    recipes["final:again"] = recipes["final:a"]
    with ThreadPoolExecutor(3) as pool:
        ids = list(pool.map(bench.build, recipes.values(), recipes))
        exported = list(pool.map(bench.export, ids))

    assert len({image.layers[1] for image in exported}) == 1
    assert [image_files(bench.engine, tag)[MODULE][1] for tag in recipes] == [b"a", b"b", b"a"]
    assert bench.names() == {"system", "final"}


def test_two_builds_of_one_stack_share_no_image_but_share_the_build_cache(bench):
    recipe = bench.recipe()
    with bench.stack(recipe) as one, bench.stack(recipe) as other:
        assert bench.engine.image(one).id != bench.engine.image(other).id
    assert bench.build(recipe) == bench.build(recipe)


def test_a_stack_is_labelled_for_clean_and_gone_after_an_error(bench):
    def fail_on_top():
        with bench.stack(bench.recipe()) as stack:
            assert bench.engine.find_image(stack).labels[MADE_LABEL] == "stack"
            raise FailedError("a step failed")

    with pytest.raises(FailedError, match="a step failed"):
        fail_on_top()
    assert [image["Id"] for image in bench.engine.api.images(all=True)] == [bench.system]


def test_a_wheel_that_is_lost_while_the_engine_reads_it_is_named(bench):
    recipe = bench.recipe()
    with bench.stack(recipe):
        pass
    lost = recipe.layers[1].files[0]
    shutil.rmtree(bench.folder / "cache/imagebuild/downloads" / lost.sha256)
    (bench.index.folder / lost.filename).unlink()

    with pytest.raises((NetworkError, FailedError), match="frame"), bench.stack(recipe):
        pass
    assert bench.names() == {"system"}


def test_a_failed_early_upload_does_not_fail_the_build(bench, capsys):
    def refuse(blob):
        raise NetworkError("The registry is away.")

    with bench.stack(bench.recipe(), on_layer=refuse):
        pass
    assert "The registry is away." in capsys.readouterr().out


def test_an_engine_that_refuses_a_layer_says_so(bench):
    recipe = recipe_of(bench.recipe().layers[0])
    with making_layers(recipe.layers, "3.12", bench.site) as [coming]:
        wrong = replace(coming.result(), diff_id=sha256(b"another layer"))
    system = cached_image(bench.engine, bench.system)
    config = json.loads(system.config)
    config["rootfs"]["diff_ids"].append(wrong.diff_id)
    del config["history"]

    with (
        Feeder(bench.engine, bench.site) as feeder,
        pytest.raises(CannotSpliceError, match="did not take the spliced layers"),
    ):
        feeder.feed(json.dumps(config).encode(), [*system.layers, wrong]).result()
    assert bench.names() == {"system"}
