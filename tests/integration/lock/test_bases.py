from imagebuild.oci.manifests import OciImage
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.site.settings import Site
from tests.support.registry import running_registry


def test_a_base_is_pinned_where_a_registry_answers_and_moves_only_when_asked(project, monkeypatch):
    assert project.image().base_digest is None
    with running_registry() as mirror:
        monkeypatch.setenv("IMAGEBUILD_REGISTRY_MIRROR", mirror.host)
        debian = Registry(Reference.parse(f"{mirror.host}/library/debian"), Site())

        def release(config):
            debian.put_manifest(debian.upload_image(OciImage(config, ()))[0], "12-slim")
            return debian.digest("12-slim")

        first = release(b"{}")
        assert project.image(retry_bases=False).base_digest is None  # as a build locks
        project.said.clear()
        assert project.image().base_digest == first
        assert not project.has_said("Resolving")
        second = release(b"{ }")
        assert project.write({"cudnn": "9.12"}).image().base_digest == first
        assert project.image(refresh_base=True).base_digest == second != first

        mirror.kill()
        assert project.image(upgrade=True).base_digest == second
        assert any("keeps its digest" in line for line in project.said)
