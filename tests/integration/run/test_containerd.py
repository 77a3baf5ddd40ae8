import os
from dataclasses import replace

from imagebuild.engine.loading import EngineImages
from imagebuild.engine.program import EngineProgram
from imagebuild.oci.manifests import make_index
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.oci.store import offline_store
from imagebuild.site.settings import Site
from tests.support.containers import docker
from tests.support.engines import running_engine
from tests.support.hosts import NEW, OLD
from tests.support.registry import running_registry
from tests.support.small_image import in_zstd, load, small_image


def test_a_pulled_image_keeps_its_labels_where_a_layer_was_there_in_another_form(monkeypatch):
    with running_registry() as server, running_engine("28") as own, monkeypatch.context() as patch:
        registry = Registry(Reference.parse(name := f"{server.host}/ml:new"), Site())
        registry.put_manifest(registry.upload_image(in_zstd(small_image(NEW)))[0], "new")
        patch.setenv("DOCKER_HOST", own.env["DOCKER_HOST"])
        load(small_image(OLD), "old:1", env=os.environ)
        docker("pull", name)

        for client in (own.connect(), EngineProgram("docker")):
            image = client.find_image(name)
            assert (image.labels["imagebuild.id"], image.architecture) == (NEW.id, "amd64")
        assert docker("ps", "--all", "--quiet").stdout == ""


def test_each_platform_of_a_pulled_base_can_be_read(tmp_path, monkeypatch):
    """As for an amd64 build on Apple silicon, the engine's own platform is not pulled at first."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with running_registry() as server, running_engine("28") as own:
        registry = Registry(Reference.parse(name := f"{server.host}/base:1"), Site())
        configs, entries = {}, []
        for architecture, claims in (("arm64", NEW), ("amd64", OLD)):
            image = small_image(claims)
            configs[architecture] = image.config.replace(b"amd64", architecture.encode())
            manifest, _ = registry.upload_image(replace(image, config=configs[architecture]))
            platform = {"os": "linux", "architecture": architecture}
            entries.append(manifest.descriptor | {"platform": platform})
        registry.put_manifest(make_index(entries), "1")
        images = EngineImages(own.connect(), offline_store())

        for architecture, config in configs.items():
            read = images.read(images.pull(name, f"linux/{architecture}").id)
            assert read.config == config
            assert read.info.size == sum(
                len(b"".join(images.store.tar_chunks(each))) for each in read.layers
            )
