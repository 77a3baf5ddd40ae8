import json
import uuid
from datetime import UTC, datetime, timedelta

import pytest

from imagebuild.model.claims import MADE_LABEL
from imagebuild.model.errors import FailedError
from imagebuild.oci.evidence import SBOM_TYPE, attach, read_report, referrers
from imagebuild.oci.manifests import OciImage, make_index
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.publish.retention import delete_expired, find_expired
from imagebuild.site.settings import Site
from tests.support.cli import imagebuild
from tests.support.gateway import gateway
from tests.support.labelled import store
from tests.support.recipes import made_up_recipe
from tests.support.registry import running_registry
from tests.support.registry_profiles import only_listed_types
from tests.support.workspace import Workspace

RECIPE, OTHER = made_up_recipe(), made_up_recipe(python="3.11")
ID, NOW = RECIPE.id, datetime.now(UTC)


@pytest.fixture(scope="module")
def server():
    with running_registry() as running:
        yield running


def client(server, name=None):
    return Registry(Reference(server.host, name or uuid.uuid4().hex), Site())


def year(number):
    return f"{number}-01-01T00:00:00Z"


@pytest.mark.parametrize("form", [{}, {"referrers": True}, {"rules": [only_listed_types]}])
def test_only_what_is_old_and_unreleased_goes_with_its_evidence(server, form, tmp_path):
    with gateway(server, **form) as front:
        registry = client(front)
        released = [f"{ID}-1.0.0", f"{ID}-1.0.0-rc.2", f"candidate-{ID}"]
        kept = [
            store(registry, RECIPE, *released, created=year(2001)),
            store(registry, RECIPE, f"{ID}-2.0.0-rc.1", created=NOW.isoformat()),
            store(registry, RECIPE, f"{ID}-0.9.0-rc.1", "someones-own", created=year(2002)),
            store(registry, RECIPE, created=year(2003)),  # pulled by its digest
            store(registry, RECIPE, "another-1.0.0-rc.1", created=year(2004)),
            in_index := store(registry, RECIPE, f"{ID}-0.8.0-rc.1", created=year(2005)),
        ]
        registry.put_manifest(make_index([in_index.descriptor]), ID)
        gone = [
            store(registry, RECIPE, f"{ID}-1.0.0-rc.1", created=year(2006)),
            store(registry, OTHER, f"candidate-{OTHER.id}"),
        ]
        evidence = [each["digest"] for each in referrers(registry, gone[0].digest)]
        registry.delete_manifest((orphan := store(registry, OTHER, created=year(2007))).digest)
        before = set(registry.tags())
        Workspace(tmp_path, repository=registry.reference.name).write()

        listed = json.loads(imagebuild("prune", "--json", cwd=tmp_path).stdout)["manifests"]
        assert set(registry.tags()) == before
        imagebuild("prune", "--delete", cwd=tmp_path)

        fresh = client(front, registry.reference.repository)
        assert before - set(fresh.tags()) == {tag for each in listed for tag in each["tags"]}
        assert all(fresh.digest(each.digest) and read_report(fresh, each.digest) for each in kept)
        assert not any(map(fresh.digest, [*(each.digest for each in gone), *evidence]))
        assert not any(e.digest[7:] in tag for e in (*gone, orphan) for tag in fresh.tags())
        assert "nothing" in imagebuild("prune", cwd=tmp_path).stderr


def test_a_fresh_candidate_of_an_old_commit_stays(server):
    registry = client(server)
    manifest = store(registry, RECIPE, f"candidate-{ID}", created=year(2001))
    attach(registry, manifest, {SBOM_TYPE: b"{}"})
    assert find_expired(registry, NOW - timedelta(days=14)) == []
    assert find_expired(registry, NOW + timedelta(days=1))[0].digest == manifest.digest


def test_old_images_of_system_packages_go(server):
    def push(*tags, created, labels=None):
        labels = {MADE_LABEL: "system"} if labels is None else labels
        config = {"architecture": "amd64", "created": created, "config": {"Labels": labels}}
        manifest, _ = registry.upload_image(OciImage(json.dumps(config).encode(), ()))
        for tag in tags:
            registry.put_manifest(manifest, tag)

    registry = client(server)
    push("system-" + "a" * 12, created="2001-01-01T00:00:00.123456789Z")
    push("system-" + "b" * 12, created=NOW.isoformat())
    push("system-" + "c" * 12, "someones-own", created=year(2002))
    push("system-" + "d" * 12, created=year(2003), labels={})
    push("system-" + "e" * 12, created=None)
    before = set(registry.tags())

    [expired] = find_expired(registry, NOW - timedelta(days=14))
    delete_expired(registry, [expired])

    assert expired.kind == "system"
    assert before - set(client(server, registry.reference.repository).tags()) == {
        "system-" + "a" * 12
    }


def test_a_candidate_that_is_published_meanwhile_stays(server):
    registry = client(server)
    manifest = store(registry, RECIPE, f"candidate-{ID}")
    expired = find_expired(registry, NOW)
    registry.put_manifest(manifest, ID)
    with pytest.raises(FailedError, match="just been published"):
        delete_expired(registry, expired)
    assert registry.digest(ID) == manifest.digest
