"""The workflows' sequence against a stand-in for each hosted registry, with an expiring login."""

import json
import os
import secrets
from collections import Counter
from dataclasses import replace

import pytest

import imagebuild
from imagebuild.model.errors import NetworkError
from imagebuild.model.report import Check, Status, Tier
from imagebuild.oci.evidence import (
    REPORT_TYPE,
    SBOM_TYPE,
    attach,
    read_attachment,
    read_report,
)
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.site.settings import Site
from tests.support.gateway import gateway
from tests.support.hosts import write_program
from tests.support.registry import USER, running_registry
from tests.support.registry_profiles import PROFILES, over_quota
from tests.support.workspace import TORCH_ID

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def server():
    with running_registry() as running:
        yield running


@pytest.fixture
def connect(built_workspace, site_env, tmp_path, monkeypatch):
    """Gives the project and a client for a gateway, whose login comes from a credential helper."""

    def to(front):
        renew(front)
        helper = write_program(
            tmp_path, "docker-credential-tests", f"#!/bin/sh\ncat {tmp_path}/login"
        )
        (tmp_path / "config.json").write_text(json.dumps({"credHelpers": {front.host: "tests"}}))
        name = f"{front.host}/{secrets.token_hex(4)}"
        own = {"DOCKER_CONFIG": tmp_path, "IMAGEBUILD_REPOSITORY": name}
        for variable, value in (site_env | helper | own).items():
            monkeypatch.setenv(variable, os.fspath(value))
        project = imagebuild.Project.load(built_workspace / "matrix.yaml")
        return project, Registry(Reference.parse(name), Site())

    def renew(front):
        front.password = secrets.token_hex(8)
        (tmp_path / "login").write_text(json.dumps({"Username": USER, "Secret": front.password}))
        front.tokens.clear()

    to.renew = renew
    return to


@pytest.mark.parametrize("profile", PROFILES)
def test_the_whole_sequence(profile, server, connect, tmp_path):
    with gateway(server, **PROFILES[profile]) as front:
        project, registry = connect(front)
        assert project.catalog(tmp_path / "empty")["images"] == []
        assert [job.cells[0].id for job in project.jobs(changed=True)] == [TORCH_ID]

        def expire_in_mid_push(method, path):
            if method == "PUT" and "/manifests/" in path and not expired:
                expired.append(connect.renew(front))

        expired, front.intercept = [], expire_in_mid_push
        [built] = project.build(push=True, hold=True)
        assert (built.error, len(expired)) == (None, 1)

        # What the GPU job does, which is to store a second report.
        on_gpu = Check("gpu", Status.PASSED, "", Tier.GPU)
        static = [check for check in built.report.checks if check.tier is Tier.STATIC]
        later = json.dumps(replace(built.report, checks=(*static, on_gpu)).as_json()).encode()
        attach(registry, registry.manifest(built.digest), {REPORT_TYPE: later})

        [pushed] = project.push(release="1.4.0", require_gpu=True)
        assert registry.digest(f"{TORCH_ID}-1.4") == pushed.published.digest == built.digest
        assert read_report(registry, built.digest).tiers_passed == ("static", "gpu")
        assert b"pkg:pypi/torch" in read_attachment(registry, built.digest, SBOM_TYPE)
        [listed] = project.catalog(tmp_path / "catalog")["images"]
        assert listed["tiers"] == ["static", "gpu"]
        assert project.jobs(changed=True) == []

        for again in (lambda: project.build(push=True), lambda: project.push(release="1.4.0")):
            front.seen.clear()
            again()
            assert {method for method, _, _ in front.seen} == {"GET", "HEAD"}
            reads = Counter(p for m, p, _ in front.seen if m == "GET" and "/manifests/" in p)
            assert list(reads.values()) == [1]


def test_a_spent_quota_is_told_in_the_registrys_words(server, connect):
    with gateway(server, tokens=True, rules=[over_quota]) as front:
        with pytest.raises(NetworkError, match=r"upper limit.*acme") as refused:
            connect(front)[0].push()
        assert "docker login" not in refused.value.remedy
