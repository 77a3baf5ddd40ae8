"""The program is tried as the image's own user, in an engine and in bubblewrap."""

from dataclasses import replace

import pytest

from imagebuild.engine.ledger import find_report
from imagebuild.model.claims import from_labels, to_labels
from imagebuild.model.service import HealthCheck, Service
from imagebuild.site.settings import load_site
from imagebuild.verification.demands import Demands
from imagebuild.verification.verifier import Verifier
from tests.support.backends import backends_on
from tests.support.programs import verdict
from tests.support.sabotage import altered, by_name, failures

pytestmark = pytest.mark.extended

SERVER = """
import http.server, os, torch
assert os.getuid() == 65534
open('/var/tmp/started', 'w')
http.server.test(http.server.SimpleHTTPRequestHandler, port=8000)
"""
ASKS = "import urllib.request; urllib.request.urlopen('http://localhost:8000')"
SERVICE = Service(
    ("python", "app.py"), "nobody", "/app", healthcheck=HealthCheck(("python", "-c", ASKS))
)


@pytest.fixture(params=["engine", "bubblewrap"])
def verify(request, engine, built_image):
    """Verify the made-up torch's image, with this file as /app/app.py."""
    in_store = request.param == "bubblewrap"

    def run(app, user="nobody", skip=()):
        claims = from_labels(engine.image(built_image).labels)
        labels = to_labels(replace(claims, code_folder="/app", service=replace(SERVICE, user=user)))
        changes = {"files": {"/app/app.py": app}, "labels": labels, "in_store": in_store}
        settings = {"User": user, "WorkingDir": "/app"}
        with (
            altered(engine, built_image, settings=settings, **changes) as image,
            backends_on(None if in_store else engine) as backends,
        ):
            backend = backends.default()
            verifier = Verifier(backend, load_site(), print)
            return verifier.verify(backend.images.find(image), Demands(None, skip=skip))

    return run


def test_a_sound_service_starts_as_its_user_and_is_well(verify):
    report = verify(SERVER)
    checks = by_name(report.checks)
    for name in ("user", "code", "command", "service", "program:app.py"):
        assert verdict(checks[name]) == "passed", checks[name].detail
    assert report.passed


def test_a_user_with_whom_no_container_starts_fails(verify):
    assert failures(verify(SERVER, "nobody:absent").checks) == {"user": {"unknown-user"}}


def test_code_that_the_user_cannot_read_fails(verify, tmp_path):
    private = tmp_path / "app.py"
    private.write_text(SERVER)
    private.chmod(0o600)
    checks = verify(private).checks
    assert {"code", "program:app.py"} <= set(failures(checks))
    assert by_name(checks)["code"].detail == "The image's user cannot read /app/app.py."


def test_a_download_is_skipped_and_a_run_with_checks_turned_off_is_not_recorded(verify):
    report = verify("raise OSError('Temporary failure in name resolution')", skip=["numpy"])
    checks = by_name(report.checks)
    assert checks["service"].detail.startswith("it needs the network")
    assert (checks["numpy"].detail, report.passed) == ("it is turned off", True)
    assert find_report(report.image) is None
