"""The real spark-submit. It starts no container here, and YARN's settings are only read."""

import json
import os
import shutil
import sys

import pytest

from tests.support.hosts import AWKWARD
from tests.support.processes import output_of
from tests.support.tools import conda_program

pytestmark = pytest.mark.extended

IMAGE = "ghcr.io/acme/ml:1"
TEXT = " ".join(AWKWARD)
JOB = """
import json, os
from pyspark import SparkContext

spark = SparkContext()
found = {
    "path": spark._jvm.System.getProperty("java.library.path"),
    "text": spark.parallelize([0], 1).map(lambda _: os.environ["TEXT"]).first(),
    "settings": dict(spark.getConf().getAll()),
}
json.dump(found, open("found.json", "w"))
"""


@pytest.fixture(scope="module")
def submit():
    [home] = conda_program("pyspark=4").glob("lib/python3.??/site-packages/pyspark")
    env = os.environ | {
        "SPARK_HOME": str(home),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_SUBMIT_OPTS": "-XX:TieredStopAtLevel=1",
        "LC_ALL": "C.UTF-8",
    }
    if not shutil.which("java"):
        env["JAVA_HOME"] = str(conda_program("openjdk=17") / "lib/jvm")

    def submit(file, *arguments, **settings):
        options = [f"--conf=spark.{key.replace('_', '.')}={v}" for key, v in settings.items()]
        command = [home / "bin/spark-submit", "--properties-file", file, *options]
        return output_of(*command, *arguments, env=env, cwd=file.parent)

    return submit


def test_a_local_job_reads_the_settings(submit, write_launcher):
    file = write_launcher("spark", IMAGE, variables=(("TEXT", TEXT),))
    (file.parent / "job.py").write_text(JOB)

    submit(file, "--master=local", "job.py", pyspark_python=sys.executable, ui_enabled="false")

    found = json.loads((file.parent / "found.json").read_text())
    assert (found["path"], found["text"]) == ("/opt/native", TEXT)
    assert found["settings"]["spark.executorEnv.YARN_CONTAINER_RUNTIME_DOCKER_IMAGE"] == IMAGE


def test_the_drivers_pod_has_the_memory_volume(submit, write_launcher, api_server):
    login = "kubernetes_authenticate_submission"

    submit(
        write_launcher("spark", IMAGE),
        *(f"--master=k8s://{api_server.url}", "--deploy-mode=cluster", "local:///job.py"),
        kubernetes_namespace="default",
        kubernetes_submission_waitAppCompletion="false",
        **{f"{login}_oauthToken": api_server.token, f"{login}_caCertFile": api_server.certificate},
    )

    [pod] = api_server.ask("GET", "/api/v1/namespaces/default/pods").json()["items"]
    [container], volumes = pod["spec"]["containers"], pod["spec"]["volumes"]
    assert (container["image"], container["args"][0]) == (IMAGE, "driver")
    assert {"name": "shm", "mountPath": "/dev/shm"} in container["volumeMounts"]
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}} in volumes
