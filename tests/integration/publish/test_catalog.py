"""The catalogue's page in a browser. The images behind it are only labels and reports."""

import json
from dataclasses import replace

import pytest

from imagebuild.compat.gpus import find_gpu, hardware_findings
from imagebuild.model.claims import Claims, to_labels
from imagebuild.model.finding import Severity
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.report import Check, Report, Status
from imagebuild.model.stack import GpuCode
from imagebuild.oci.evidence import REPORT_TYPE, attach
from imagebuild.oci.manifests import CREATED, OciImage
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.site.settings import Site
from tests.support.browser import chromium
from tests.support.cli import imagebuild
from tests.support.recipes import STACK
from tests.support.registry import running_registry

MATRIX = """
version: 1
repository: {repository}
matrix:
  framework: [torch==2.8.0, torch==2.6.0, tensorflow==2.20.0]
  cuda: [11.8, 12.8]
  python: [3.11, 3.12]
"""
NEW, OLD = "torch2.8.0-cuda12.8-py3.12", "torch2.6.0-cuda11.8-py3.12"
TENSORFLOW, FAILED = "tensorflow2.20.0-cuda12.8-py3.12", "torch2.8.0-cuda12.8-py3.11"
STACKS = {
    TENSORFLOW: replace(STACK, framework="tensorflow", version="2.20.0"),
    OLD: replace(
        STACK,
        version="2.6.0",
        variant="11.8",
        cuda="11.8.0",
        cudnn="9.1.0.70",
        gpu_code=GpuCode(sass=("60", "70", "80", "90")),
        lowest_driver="450.80.02",
    ),
    NEW: STACK,
}
MARKUP = "<b>x</b>"


def publish(registry, image_id, stack, status):
    claims = Claims(image_id, stack, needs=RuntimeNeeds(ipc="host"))
    config = {"config": {"Labels": to_labels(claims) | {CREATED: MARKUP}}}
    manifest, _ = registry.upload_image(OciImage(json.dumps(config).encode(), ()))
    report = Report("", (Check("made up", status, ""),))
    attach(registry, manifest, {REPORT_TYPE: json.dumps(report.as_json()).encode()})
    registry.put_manifest(manifest, image_id)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("catalog")
    with running_registry() as server:
        registry = Registry(Reference(server.host, "acme/ml"), Site())
        for image_id, stack in STACKS.items():
            publish(registry, image_id, stack, Status.PASSED)
        publish(registry, FAILED, STACK, Status.FAILED)
        (folder / "matrix.yaml").write_text(MATRIX.format(repository=registry.reference.name))
        assert f"{FAILED} is left out" in imagebuild("catalog", cwd=folder).stderr
        imagebuild("catalog", cwd=folder)  # its own files may be overwritten
    return folder


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser, folder):
    browser.open((folder / "catalog/index.html").as_uri())
    return browser


def shown(page, **choices):
    return page.evaluate(f"""{{
        const form = document.forms[0];
        for (const [name, value] of Object.entries({json.dumps(choices)})) form[name].value = value;
        form.dispatchEvent(new Event("change"));
        const cards = [...document.querySelectorAll("article")];
        cards.filter((card) => card.checkVisibility()).map((card) => card.id)
    }}""")


def text_of(page, selector):
    return page.evaluate(f"document.querySelector({json.dumps(selector)}).textContent")


def test_it_lists_the_images_that_passed_and_loads_nothing_else(page):
    assert shown(page) == list(STACKS)
    assert len(page.seen("Network.requestWillBeSent")) == 1
    assert page.seen("Log.entryAdded") == page.seen("Runtime.exceptionThrown") == []


def test_choices_narrow_it_and_the_rest_get_their_reason(page):
    assert shown(page, framework="torch") == [OLD, NEW]
    assert shown(page, gpu="RTX 5090") == [NEW]
    assert "has no code for" in text_of(page, "#unfit")
    assert shown(page, gpu="V100", driver="470") == [OLD]
    assert "needs driver 525.60.13" in text_of(page, "#unfit")
    assert shown(page, gpu="H100", driver="535") == [OLD, NEW]
    assert "minor-version mode" in text_of(page, f'[id="{NEW}"] .notes')
    page.open(page.evaluate("location.href"))
    assert text_of(page, "#count") == "2 images for H100 (sm_90) with driver 535"


@pytest.mark.parametrize("gpu", ["K80", "P100", "T4", "A100", "H800", "B200"])
def test_its_verdicts_are_those_of_the_rules(page, gpu):
    for driver in ("450", "525", "570", "590"):
        findings = {i: hardware_findings(s, [find_gpu(gpu)], driver) for i, s in STACKS.items()}
        works = [i for i in STACKS if all(f.severity is not Severity.ERROR for f in findings[i])]
        assert shown(page, gpu=gpu, driver=driver) == works


def test_the_grid_has_every_cell_and_the_reason_for_each_dropped_one(page, folder):
    catalog = json.loads((folder / "catalog/catalog.json").read_text())
    assert page.evaluate("document.querySelectorAll('td .badge').length") == 12
    assert FAILED in [cell["id"] for cell in catalog["missing"]]
    assert catalog["dropped"]
    for cell in catalog["dropped"]:
        [reason, *_] = (f["message"] for f in cell["findings"] if f["severity"] == "error")
        assert reason in text_of(page, f'[data-id="{cell["id"]}"]')


def test_a_command_can_be_copied(page):
    page.call(
        "Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"]
    )
    copied = page.evaluate(
        "document.querySelector('button').click(); navigator.clipboard.readText()"
    )
    assert copied.startswith("docker pull 127.0.0.1:")
    assert copied.endswith(f"/acme/ml:{TENSORFLOW}")


def test_labels_add_no_markup_and_no_flag(page):
    assert MARKUP in text_of(page, "article")
    assert page.evaluate("document.querySelector('b')") is None
    assert "--ipc" not in text_of(page, "main")


def test_it_fits_a_phone(page):
    page.open(page.evaluate("location.href"), width=360)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_someone_elses_page_is_not_overwritten(folder):
    (folder / "index.html").write_text("mine")
    assert "did not write it" in imagebuild("catalog", "-o", ".", cwd=folder, status=2).stderr
    assert (folder / "index.html").read_text() == "mine"
