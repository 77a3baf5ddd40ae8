"""A push believes only what it reads back, and leaves other projects' tags alone."""

import json
import uuid

import pytest

from imagebuild.backends import Backends
from imagebuild.build.provenance import Provenance
from imagebuild.compat.judge import judge
from imagebuild.matrix.plan import Plan
from imagebuild.model.claims import to_labels
from imagebuild.model.errors import FailedError, NetworkError
from imagebuild.oci.evidence import REPORT_TYPE, attach, read_attachment
from imagebuild.oci.manifests import OciImage, blob_of
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.publish.publisher import Publisher
from imagebuild.site.settings import Site
from tests.support.gateway import gateway
from tests.support.labelled import PASSED, store
from tests.support.recipes import made_up_recipe
from tests.support.registry import running_registry

RECIPE = made_up_recipe()
ID = RECIPE.id
PAGE = 200, {"Content-Type": "text/html"}, b"<html>Please log in</html>"
NOT_FOUND = 404, {}, b""


@pytest.fixture(scope="module")
def server():
    with running_registry() as running:
        yield running


@pytest.fixture
def front(server, monkeypatch):
    monkeypatch.setattr("imagebuild.oci.registry.sleep", lambda seconds: None)
    with gateway(server, page_size=3) as running:
        running.repository = f"{running.host}/{uuid.uuid4().hex}"
        running.registry = Registry(Reference.parse(running.repository), Site())
        yield running


@pytest.fixture
def push(front, tmp_path):
    def tag(content, release=None, name="app", *, labelled=True, take_over=False, hold=False):
        plan = Plan(tmp_path / "matrix.yaml", name, release, (), (judge(RECIPE.cell),), ())
        provenance, site = Provenance(plan, take_over), Site(repository=front.repository)
        publisher = Publisher(
            plan,
            Backends(None, site, print),
            site,
            print,
            hold=hold,
            require_own=provenance.require_own,
        )
        labels = to_labels(RECIPE.claims) | {"content": content}
        if labelled:
            labels |= provenance.labels(RECIPE)
        image = OciImage(json.dumps({"config": {"Labels": labels}}).encode(), ())
        return publisher.tag(RECIPE, publisher.registry.upload_image(image)[0])

    return tag


def content_of(front, tag):
    return front.registry.read_image(tag).labels["content"]


def answer(front, method, part, reply, which=None):
    """Answer matching requests in the registry's place: all, or those numbered in `which`."""
    front.seen.clear()

    def intercept(asked, path):
        is_chosen = which is None or front.count(method, part) in which
        return asked == method and part in path and is_chosen and reply

    front.intercept = intercept


@pytest.mark.parametrize("hold", [False, True], ids=["public", "candidate"])
def test_another_projects_tag_is_replaced_only_when_asked(front, push, hold):
    tags = push("speech", name="speech", hold=hold).tags
    with pytest.raises(FailedError, match="another project's image"):
        push("vision", "1.0.0", name="vision", hold=hold)
    assert {tag: content_of(front, tag) for tag in front.registry.tags()} == dict.fromkeys(
        tags, "speech"
    )
    push("vision", name="vision", hold=hold, take_over=True)
    assert push("more vision", name="vision", hold=hold).moved == tags


def test_a_project_goes_on_from_its_images_that_have_no_identity(front, push):
    push("old", labelled=False)
    push("new")
    assert content_of(front, ID) == "new"


@pytest.mark.parametrize("is_new", [True, False], ids=["a new tag", "a tag that moves"])
def test_a_tag_that_a_proxy_swallowed_is_not_called_pushed(front, push, is_new):
    if not is_new:
        push("old")
    answer(front, "PUT", f"manifests/{ID}", PAGE)
    with pytest.raises(NetworkError, match=f"the tag {ID}, but does not show it"):
        push("new")


def test_a_tag_that_shows_late_is_waited_for(front):
    manifest = store(front.registry, RECIPE)
    answer(front, "HEAD", "manifests/late", NOT_FOUND, which=(1, 2))
    front.registry.put_manifest(manifest, "late")
    assert front.count("PUT", "manifests/late") == 1


@pytest.mark.parametrize("which", [(1,), (2,)], ids=["the referrer", "its listing"])
def test_evidence_that_a_proxy_swallowed_once_is_stored_another_way(front, which):
    manifest = store(front.registry, RECIPE)
    answer(front, "PUT", "manifests/", PAGE, which)
    attach(front.registry, manifest, {REPORT_TYPE: b"later"})
    reader = Registry(front.registry.reference, Site())
    assert read_attachment(reader, manifest.digest, REPORT_TYPE) == b"later"


def test_evidence_that_is_taken_and_never_listed_is_stored_another_way(server):
    with gateway(server, referrers=True) as front:
        answer(front, "GET", "/referrers/", (200, {}, b'{"manifests": []}'))
        manifest = store(registry := Registry(Reference(front.host, "unlisted"), Site()), RECIPE)
        assert read_attachment(registry, manifest.digest, REPORT_TYPE) == PASSED


@pytest.mark.parametrize(
    ("method", "part", "write"),
    [
        ("PUT", "manifests/", lambda to, image: attach(to, image, {REPORT_TYPE: b"later"})),
        ("PUT", "blobs/", lambda to, image: to.upload(blob_of(b"layer", "text/plain"))),
        ("DELETE", "manifests/", lambda to, image: to.delete_manifest(image.digest)),
    ],
    ids=["evidence", "a blob", "a deletion"],
)
def test_every_other_write_is_read_back_too(front, method, part, write):
    manifest = store(front.registry, RECIPE)
    answer(front, method, part, PAGE)
    with pytest.raises(NetworkError, match="does not show it"):
        write(front.registry, manifest)


def test_one_missing_list_does_not_move_a_family_back(front, push):
    push("current", "2.1.0")
    answer(front, "GET", "tags/list", NOT_FOUND, which=(1,))
    push("backport", "2.0.1")
    assert [content_of(front, f"{ID}-{end}") for end in ("2", "2.0")] == ["current", "backport"]


@pytest.mark.parametrize(
    ("reply", "which"),
    [(NOT_FOUND, None), ((200, {}, b'{"tags": null}'), None), (NOT_FOUND, (2,))],
    ids=["missing", "empty", "broken off"],
)
def test_no_tag_moves_on_a_list_that_cannot_be_right(front, push, reply, which):
    push("current", "2.1.0")
    answer(front, "GET", "tags/list", reply, which)
    with pytest.raises(NetworkError, match="list"):
        push("backport", "2.0.1")
    assert {content_of(front, tag) for tag in (ID, f"{ID}-2")} == {"current"}


def test_one_missing_answer_does_not_overwrite_a_release(front, push):
    push("first", "2.1.0")
    answer(front, "HEAD", f"{ID}-2.1.0", NOT_FOUND, which=(1,))
    with pytest.raises(FailedError, match="published already"):
        push("second", "2.1.0")
