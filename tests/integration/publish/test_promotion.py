"""`promote` and `sbom` between real registries, on a host with no engine and no matrix."""

import json
import os
import re
import sys
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

import imagebuild
from imagebuild.backends import Backends
from imagebuild.compat.judge import judge
from imagebuild.matrix.plan import Plan
from imagebuild.model.claims import ID_LABEL, PROJECT_LABEL, to_labels
from imagebuild.model.errors import FailedError, InputError, NetworkError
from imagebuild.model.report import Check, Report, Status, Tier
from imagebuild.model.stack import Platform
from imagebuild.oci import evidence
from imagebuild.oci.evidence import REPORT_TYPE, SBOM_TYPE, attach, read_report
from imagebuild.oci.manifests import LAYER_TYPE, VERSION, OciImage, blob_of, make_manifest
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.publish.publisher import Publisher
from imagebuild.publish.sbom import make_sbom
from imagebuild.site.settings import Site
from tests.support import cli
from tests.support.gateway import gateway
from tests.support.labelled import PASSED
from tests.support.processes import output_of
from tests.support.recipes import made_up_recipe
from tests.support.registry import PASSWORD, docker_login, running_registry
from tests.support.registry_profiles import PROFILES
from tests.support.release import RELEASES, read_json
from tests.support.tools import conda_program

pytestmark = pytest.mark.extended

RECIPE, ARM = made_up_recipe(tags=("latest",)), made_up_recipe(platform=Platform.ARM64)
OTHER = made_up_recipe(python="3.11", stack=replace(RECIPE.claims.stack, python="3.11.9"))
ID = RECIPE.id
FULL = "torch2.8.0-cuda12.8.1-cudnn9.10.2.21-nccl2.27.3-py3.12.15"
SIGNATURE = "application/vnd.dev.sigstore.bundle.v0.3+json"


@pytest.fixture(scope="module")
def servers():
    with running_registry() as one, running_registry() as other:
        yield one, other


@pytest.fixture(autouse=True)
def _no_engine_and_no_matrix(servers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("IMAGEBUILD_ENGINE", "none")


def new(server):
    return f"{server.host}/{uuid.uuid4().hex}"


def client(name):
    return Registry(Reference.parse(name), Site())


def report_of(status, tier=Tier.STATIC):
    checks = (Check("a", Status.PASSED, ""), Check("b", status, "", tier))
    return json.dumps(Report("", checks).as_json()).encode()


def upload(name, content, recipe=RECIPE, labels=None, report=PASSED):
    """Store an image whose one layer is `content`, with its evidence and no tag."""
    layer = blob_of(content.encode() * 20_000, LAYER_TYPE)
    config = {
        "architecture": recipe.cell.platform.architecture,
        "config": {"Labels": to_labels(recipe.claims) | {"content": content} | (labels or {})},
        "rootfs": {"diff_ids": [layer.digest]},
    }
    registry = client(name)
    manifest, _ = registry.upload_image(OciImage(json.dumps(config).encode(), (layer,)))
    documents = {SBOM_TYPE: make_sbom(recipe, manifest.digest, [])}
    attach(registry, manifest, documents | ({REPORT_TYPE: report} if report else {}))
    return manifest


def tag(name, manifest, release, recipe=RECIPE, matrix=(), asked=None):
    """Tag it as `push` does. `release` is the matrix's."""
    judgements = tuple(judge(each.cell) for each in matrix or [recipe])
    plan = Plan(Path("matrix.yaml"), name, release, (), judgements, ())
    publisher = Publisher(plan, Backends(None, Site(), print), Site(), print, release=asked)
    return publisher.tag(recipe, manifest)


def publish(name, content, release=None, recipe=RECIPE, matrix=(), **more):
    manifest = upload(name, content, recipe, **more)
    tag(name, manifest, release, recipe, matrix)
    return manifest


def contents(name):
    """What each public tag leads to, with the id left out of its name."""
    registry = client(name)
    tags = [each for each in registry.tags() if not evidence.subject_of(each)]
    return {each.removeprefix(ID): registry.read_image(each).labels["content"] for each in tags}


def sign(name, subject, text=b"a signature"):
    """Attach a signature in both of cosign's forms. Return the referrer."""
    registry = client(name)
    config, layer = blob_of(b"{}", "application/vnd.oci.empty.v1+json"), blob_of(text, SIGNATURE)
    metadata = {"artifactType": SIGNATURE, "annotations": {}}
    referrer = make_manifest(config, [layer], subject=subject.descriptor, **metadata)
    under_tag, _ = registry.upload_image(OciImage(b"{}", (layer,)))
    registry.put_manifest(under_tag, f"{evidence.tag_of(subject.digest)}.sig")
    if "OCI-Subject" not in registry.put_manifest(referrer).headers:
        evidence.list_under_tag(registry, subject.digest, [referrer.descriptor | metadata])
    return referrer


def test_the_manuals_recipes_promote_roll_back_and_release(servers, tmp_path):
    def run(script):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        local = script.replace("ghcr.io/acme", owner)
        output_of("sh", "-ec", local, cwd=tmp_path, env=os.environ | {"PATH": path})

    owner = new(servers[0])
    staging, production = f"{owner}/staging", f"{owner}/ml"
    page = (cli.ROOT / "docs/publishing.md").read_text()
    promote, roll_back, release, sbom = re.findall(r"```sh\n(imagebuild (?:prom|sbom).*)", page)
    publish(staging, "good", "1.0.0")
    imagebuild.promote(f"{staging}:{ID}", production)
    bad = publish(staging, "bad", "1.1.0")
    publish(staging, "other", "1.1.0", OTHER)
    publish(staging, "mended", "1.2.0-rc.1")

    run(promote)
    moving = ["", FULL, "-1", "latest"]
    assert {contents(production)[each] for each in (*moving, "-1.1", "-1.1.0")} == {"bad"}
    assert contents(production)[f"{OTHER.id}-1"] == "other"
    assert client(production).digest(ID) == bad.digest

    before = contents(production)
    run(roll_back)
    assert contents(production) == before | dict.fromkeys(moving, "good")

    run(release)
    assert contents(production) == before | dict.fromkeys([*moving, "-1.2", "-1.2.0"], "mended")

    run(sbom)
    printed = read_json(tmp_path / "sbom.json")
    assert printed["metadata"]["component"]["version"] == client(production).digest(ID)


@pytest.mark.parametrize("profile", ["ghcr", "docker-hub", "ecr", "google", "harbor"])
@pytest.mark.parametrize("source_has_api", [False, True])
def test_all_the_evidence_reaches_another_registry(
    servers, profile, source_has_api, tmp_path, monkeypatch
):
    with (
        gateway(servers[0], referrers=source_has_api) as near,
        gateway(servers[1], **PROFILES[profile]) as far,
    ):
        monkeypatch.setenv(*docker_login(tmp_path / "login", far.host, PASSWORD).popitem())
        source, destination = new(near), new(far)
        manifest = publish(source, "one", "1.0.0")
        signature = sign(source, manifest)

        [result] = imagebuild.promote(f"{source}:{ID}-1.0.0", destination)

        there = client(destination)
        assert (result.digest, result.moved) == (manifest.digest, result.tags)
        assert contents(destination) == contents(source)
        for kind in evidence.OUR_TYPES:
            here = evidence.read_attachment(client(source), manifest.digest, kind)
            assert evidence.read_attachment(there, manifest.digest, kind) == here is not None
        assert signature.digest in [e["digest"] for e in evidence.referrers(there, manifest.digest)]
        under_tag = f"{evidence.tag_of(manifest.digest)}.sig"
        assert there.digest(under_tag) == client(source).digest(under_tag)
        far.seen.clear()
        [again] = imagebuild.promote(f"{source}:{ID}-1.0.0", destination)
        assert again.as_json()["status"] == "unchanged"
        assert {method for method, _, _ in far.seen} == {"GET", "HEAD"}


def test_within_one_registry_no_layer_is_sent(servers, tmp_path, monkeypatch):
    with gateway(servers[0], tokens=True) as front:
        monkeypatch.setenv(*docker_login(tmp_path / "login", front.host, PASSWORD).popitem())
        [layer] = publish(source := new(front), "large").json()["layers"]
        front.seen.clear()
        [result] = imagebuild.promote(f"{source}:{ID}", destination := new(front))
        assert front.count("GET", layer["digest"]) == 0
        assert result.uploaded < layer["size"]
        assert client(destination).has_blob(layer["digest"])


def test_signatures_that_are_refused_stop_the_tags_and_the_destinations_own_stay(servers):
    manifest = publish(source := new(servers[0]), "one")
    sign(source, manifest)
    with gateway(servers[1], rules=PROFILES["gitlab"]["rules"]) as front:
        with pytest.raises(NetworkError, match="signatures could not be copied"):
            imagebuild.promote(f"{source}:{ID}", strict := new(front))
        assert contents(strict) == {}
        imagebuild.promote(f"{source}:{ID}", strict, signatures=False)
        assert read_report(client(strict), client(strict).digest(ID)).passed

    imagebuild.promote(f"{source}:{ID}", destination := new(servers[1]), signatures=False)
    sign(destination, manifest, b"production's")
    imagebuild.promote(f"{source}:{ID}", destination)
    there = client(destination)
    layers = there.manifest(f"{evidence.tag_of(manifest.digest)}.sig").json()["layers"]
    assert [there.small_blob(each["digest"]) for each in layers] == [
        b"production's",
        b"a signature",
    ]


def test_cosign_verifies_a_promoted_image(servers, tmp_path):
    def cosign(*arguments):
        program = conda_program("cosign=2") / "bin/cosign"
        env = os.environ | {"COSIGN_PASSWORD": "", "HOME": str(tmp_path)}
        return output_of(program, *arguments, cwd=tmp_path, env=env)

    manifest = publish(source := new(servers[0]), "one")
    cosign("generate-key-pair")
    cosign("sign", "--key=cosign.key", "--tlog-upload=false", f"{source}@{manifest.digest}")
    imagebuild.promote(f"{source}:{ID}", destination := new(servers[1]))
    offline = ["--key=cosign.pub", "--insecure-ignore-tlog", "--offline"]
    assert manifest.digest in cosign("verify", *offline, f"{destination}:{ID}")


@pytest.mark.parametrize(
    ("report", "options", "words"),
    [
        (None, {}, "no verification report"),
        (report_of(Status.FAILED), {}, "has failed verification"),
        (PASSED, {"require_gpu": True}, "not passed the GPU tier"),
    ],
    ids=["no report", "failed", "no GPU"],
)
def test_one_image_that_has_not_passed_stops_the_whole_release(servers, report, options, words):
    source, destination = map(new, servers)
    publish(source, "good", "1.0.0", OTHER, report=report_of(Status.PASSED, Tier.GPU))
    publish(source, "doubtful", "1.0.0", report=report)
    for target in (destination, None):
        with pytest.raises(FailedError, match=words):
            imagebuild.promote(source, target, release="v1.0.0", **options)
    assert client(destination).tags() == []


def test_what_the_destination_has_found_out_counts(servers):
    source, destination = map(new, servers)
    manifest = publish(source, "one")
    imagebuild.promote(f"{source}:{ID}", destination)
    attach(client(destination), manifest, {REPORT_TYPE: report_of(Status.PASSED, Tier.GPU)})
    imagebuild.promote(f"{source}:{ID}", destination)
    assert Tier.GPU in read_report(client(destination), manifest.digest).tiers_passed
    attach(client(destination), manifest, {REPORT_TYPE: report_of(Status.FAILED, Tier.GPU)})
    with pytest.raises(FailedError, match="has failed"):
        imagebuild.promote(f"{source}:{ID}", destination, release="1.0.0")


def test_releases_and_other_projects_tags_are_not_overwritten(servers):
    source, destination = map(new, servers)
    publish(destination, "theirs", "1.0.0", labels={PROJECT_LABEL: "folder=a"})
    publish(source, "ours", "1.0.0", labels={PROJECT_LABEL: "folder=b"})
    before = contents(destination)
    with pytest.raises(FailedError, match="another project's"):
        imagebuild.promote(f"{source}:{ID}", destination, release="2.0.0")
    for target in (destination, f"{destination}:{ID}-1.0.0"):
        with pytest.raises(FailedError, match="a release never changes"):
            imagebuild.promote(f"{source}:{ID}", target, take_over=True)
    assert contents(destination) == before
    imagebuild.promote(f"{source}:{ID}", f"{destination}:stable")
    assert contents(destination) == before | {"stable": "ours"}

    publish(source, "a neighbour's", "1.0.0", OTHER, labels={PROJECT_LABEL: "folder=c"})
    with pytest.raises(InputError, match="two matrices"):
        imagebuild.promote(source, release="1.0.0")


def test_a_backport_leaves_the_later_family_and_a_slip_makes_no_release(servers):
    source, destination = map(new, servers)
    publish(destination, "current", "1.1.0")
    publish(source, "backport", "1.0.1")
    imagebuild.promote(f"{source}:{ID}-1.0.1", destination)
    assert [contents(destination)[each] for each in ("-1", "-1.0")] == ["current", "backport"]
    with pytest.raises(InputError, match=r"It has: 1.1.0, 1.0.1"):
        imagebuild.promote(f"{destination}:{ID}", release="1.0.0")
    imagebuild.promote(f"{destination}:{ID}", release="1.0.1")
    assert contents(destination)["-1"] == "backport"


def test_both_platforms_go_together(servers):
    def served(tag):
        images = [client(destination).read_image(tag, each) for each in Platform]
        return [(image.labels[ID_LABEL], image.labels["content"]) for image in images]

    source, destination = map(new, servers)
    for release in ("1.0.0", "1.1.0"):
        for recipe in (ARM, RECIPE):
            amd64 = publish(source, release, release, recipe, matrix=(RECIPE, ARM))
        imagebuild.promote(source, destination, release=release)
    assert client(destination).digest(ID) == client(source).digest(ID)
    with pytest.raises(FailedError, match="would lose one"):
        imagebuild.promote(f"{destination}@{amd64.digest}")

    imagebuild.promote(f"{destination}:{ID}-1.0.0")

    assert served(ID) == served(f"{ID}-1") == [(ID, "1.0.0"), (ARM.id, "1.0.0")]
    assert client(destination).read_image(f"{ARM.id}-1").labels["content"] == "1.0.0"
    of_arm = imagebuild.sbom(f"{destination}:{ID}", platform="arm64")
    assert of_arm["metadata"]["component"]["name"] == ARM.id


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_an_image_of_an_earlier_release_is_promoted(servers, release):
    source, destination = map(new, servers)
    config = {"architecture": "amd64", "config": {"Labels": read_json(release / "labels.json")}}
    registry = client(source)
    manifest, _ = registry.upload_image(OciImage(json.dumps(config).encode(), ()))
    attach(registry, manifest, {REPORT_TYPE: (release / "report.json").read_bytes()})
    registry.put_manifest(manifest, f"{ID}-1.4.0")

    [result] = imagebuild.promote(source, destination, release="1.4.0")

    assert result.moved == (ID, FULL, f"{ID}-1.4.0", f"{ID}-1.4", f"{ID}-1")
    assert read_report(client(destination), manifest.digest).passed


def test_a_raised_release_changes_the_label_and_no_layer(servers):
    first = publish(name := new(servers[0]), "same", "1.0.0", labels={VERSION: "1.0.0"})

    assert tag(name, first, None, asked="1.0.1").digest == first.digest
    assert tag(name, first, "1.1.0", asked="none").digest == first.digest
    raised = tag(name, first, "1.1.0")

    registry = client(name)
    image = registry.read_image(ID)
    assert (image.digest, image.labels[VERSION]) == (raised.digest, "1.1.0")
    assert image.manifest.json()["layers"] == first.json()["layers"]
    assert registry.digest(f"{ID}-1.0.0") == first.digest
    assert read_report(registry, image.digest).image == image.config_digest
    assert imagebuild.sbom(f"{name}:{ID}")["metadata"]["component"]["version"] == image.digest
    assert tag(name, first, "1.1.0").moved == ()
    assert tag(name, image.manifest, "1.0.0").digest == first.digest


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["promote", "{name}"], 2, "names no image"),
        (["promote", "{name}:absent"], 2, "There is no image"),
        (["promote", "{name}:foreign"], 1, "not published by imagebuild"),
        (["promote", "{name}:foreign", "production"], 2, "only a local name"),
        (["promote", "{name}", "--release", "1.4"], 2, "not a semantic version"),
        (["promote", "{name}", "--release", "1.4.0"], 2, "no image of release"),
        (["sbom", "{name}:foreign"], 2, "No SBOM"),
    ],
)
def test_mistakes_get_one_clear_message(servers, arguments, status, words):
    registry = client(name := new(servers[0]))
    registry.put_manifest(registry.upload_image(OciImage(b"{}", ()))[0], "foreign")
    filled = [each.format(name=name) for each in arguments]
    assert words in cli.imagebuild(*filled, status=status).stderr
