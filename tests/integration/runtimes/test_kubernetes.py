import pytest

from imagebuild.launchers.launch import Mount
from imagebuild.model.service import HealthCheck, Service
from tests.support.hosts import AWKWARD

pytestmark = pytest.mark.extended

NAMESPACE = b"""
apiVersion: v1
kind: Namespace
metadata: {name: guarded, labels: {pod-security.kubernetes.io/warn: baseline}}
"""
JOBS = "/apis/batch/v1/namespaces/guarded/jobs?dryRun=All&fieldValidation=Strict"


@pytest.fixture
def submit(api_server, write_launcher):
    """Gives the pod as the server understood it, and what its baseline profile objects to."""
    api_server.ask("POST", "/api/v1/namespaces", NAMESPACE)

    def submit(**settings):
        job = write_launcher("kubernetes", "ghcr.io/acme/ml:1", **settings)
        answer = api_server.ask("POST", JOBS, job.read_bytes())
        assert answer.ok, answer.text
        return answer.json()["spec"]["template"]["spec"], answer.headers.get("Warning", "")

    return submit


def test_the_usual_job_passes_the_baseline_profile(submit):
    words = [*(word for word in AWKWARD if "$" not in word), "y", "1e3", "0o7", "null"]

    pod, objections = submit(command=(*words, "$HOME $(id) $$"), gpu_count=2)

    [container] = pod["containers"]
    assert objections == ""
    assert pod["volumes"] == [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}}]
    assert container["volumeMounts"] == [{"name": "shm", "mountPath": "/dev/shm"}]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert container["args"] == [*words, "$HOME $$(id) $$$"]  # the kubelet halves `$$`


def test_what_the_user_grants_is_valid_too(submit, data_folder):
    needs = {"ipc": "host", "infiniband": "required", "gpus": "none"}

    pod, objections = submit(needs=needs, mounts=(Mount(str(data_folder), "/data"),))

    assert pod["volumes"][0]["hostPath"]["path"] == str(data_folder)
    assert "hostIPC" in objections
    assert "IPC_LOCK" in objections


def test_a_server_gets_a_valid_deployment_and_service(api_server, write_launcher):
    api_server.ask("POST", "/api/v1/namespaces", NAMESPACE)
    service = Service(("serve",), ports=("8000", "53/udp"), healthcheck=HealthCheck(("true",)))
    mounts = (Mount("My_Models", "/models", is_volume=True),)
    file = write_launcher("kubernetes", "ghcr.io/acme/ml:1", service=service, mounts=mounts)
    places = ("/apis/apps/v1/namespaces/guarded/deployments", "/api/v1/namespaces/guarded/services")
    for place, document in zip(places, file.read_bytes().split(b"\n---\n"), strict=True):
        answer = api_server.ask("POST", f"{place}?dryRun=All&fieldValidation=Strict", document)
        assert answer.ok, answer.text
        assert "Warning" not in answer.headers
