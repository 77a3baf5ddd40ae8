"""An index that refuses or does not answer is never reported as a conflict between packages."""

import pytest

import imagebuild
from imagebuild.lock.locking import site_for
from imagebuild.matrix.plan import load_plan
from imagebuild.model.errors import NetworkError, OutsideError
from imagebuild.model.progress import Reporter
from imagebuild.resolve import uv
from tests.support.git import pyproject
from tests.support.wheels import make_wheel

LOGIN_PAGE = '<form><input type="password"></form><a href="/help">Help</a>'


@pytest.fixture(params=["true", "false"], ids=["explicit", "first"])
def private(request, project, other, tmp_path, monkeypatch):
    """A project that takes `acme` from its own index. PyPI has a stranger's."""
    monkeypatch.setenv("HOME", str(tmp_path))
    make_wheel(other.folder, "acme", "1.0")
    project.publish("acme", "9.0")
    index = f"[[tool.uv.index]]\nname = 'our-corp'\nurl = '{other.url}'\nexplicit = {request.param}"
    if request.param == "true":
        index += "\n[tool.uv.sources]\nacme = {index = 'our-corp'}"
    project.put("pyproject.toml", pyproject("app", "acme", more=index))
    return project.write(packages={"requirements": "pyproject.toml"})


def refusal(project):
    with pytest.raises(NetworkError) as caught:
        project.lock()
    assert "~/.netrc" in caught.value.remedy
    return caught.value.message


def test_a_refusal_and_a_login_page_name_the_index(private, other):
    other.pages["/simple/acme/"] = LOGIN_PAGE
    assert "index-our-corp at 127.0.0.1 answered with a login page" in refusal(private)
    other.password = "s3cret"
    assert "index-our-corp at 127.0.0.1: it answered 401" in refusal(private)


def test_a_mirrors_login_page_is_no_conflict(project):
    project.index.pages["/simple/uv/"] = LOGIN_PAGE
    assert "login page" in refusal(project)


def test_an_indexs_login_is_found_where_uv_finds_it(private, other, tmp_path, monkeypatch):
    other.password = "s3cret"
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login builder password s3cret")
    assert private.versions()["acme"] == "1.0"

    private.lock_file.unlink()
    (tmp_path / ".netrc").unlink()
    monkeypatch.setenv("UV_INDEX_OUR_CORP_USERNAME", "builder")
    monkeypatch.setenv("UV_INDEX_OUR_CORP_PASSWORD", "s3cret")
    assert private.versions()["acme"] == "1.0"
    assert "s3cret" not in private.lock_file.read_text()
    assert site_for(load_plan(private.workspace / "matrix.yaml")).netrc is None  # the builds' own


def test_a_vendors_index_that_fails_is_named_with_what_pypi_has(project, vendor):
    vendor.password = "s3cret"
    with pytest.raises(NetworkError) as caught:
        project.write({"cuda": "12.6"}).lock()
    assert "mirrors.vendors.pytorch-cu126" in caught.value.remedy
    assert "`cuda: 12.8`" in caught.value.remedy


def test_a_conflict_reads_the_same_at_any_width(project, monkeypatch):
    project.publish("server", "1.0", "torch==2.9.0")
    wide = project.require("server").refusal()
    monkeypatch.setenv("COLUMNS", "40")
    assert "torch==2.9.0" in wide
    assert project.refusal() == wide


def test_a_uv_whose_trace_is_silent_stops_the_lock(project, monkeypatch):
    monkeypatch.setattr(uv, "_TRACE", "off")
    with pytest.raises(OutsideError, match="does not say which releases it tried"):
        project.lock()


def test_warnings_reach_the_reporter_as_warnings(project):
    warnings = []
    reporter = Reporter()
    reporter.warning = warnings.append
    project.publish("six", "1.0")
    project.require("six[trian]")
    imagebuild.Project.load(project.workspace / "matrix.yaml", reporter=reporter).lock()
    assert warnings == ["six 1.0 has no extra named trian."]


def test_a_vendors_index_that_refuses_has_pypis_build_as_a_way_round(
    project, other, tmp_path, monkeypatch
):
    other.password = "s3cret"
    settings = tmp_path / "settings.yaml"
    settings.write_text(f"version: 1\nmirrors: {{vendors: {{pytorch-cu126: '{other.url}'}}}}")
    monkeypatch.setenv("IMAGEBUILD_SETTINGS", str(settings))
    with pytest.raises(NetworkError) as caught:
        project.require("torch==2.8.0+cu126", {"cuda": "12.6"}).lock()
    assert "write `cuda: 12.8` in the matrix" in caught.value.remedy
    assert project.require("torch==2.8.0+cu126", {"cuda": "12.8"}).versions()["torch"] == "2.8.0"
