import os

from imagebuild.engine.program import EngineProgram
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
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
