"""A platform team's whole job: a base, a service on it, a release, a promotion and a rollback."""

import gzip
import json
import secrets
import subprocess
import tarfile

import pytest
import yaml
from uv import find_uv_bin

from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.oci.streams import CHUNK, as_stream
from imagebuild.site.network import child_environment
from imagebuild.site.settings import Site, load_site
from tests.support.containers import docker
from tests.support.git import commit, pyproject, write_files
from tests.support.index import USER, serve_index
from tests.support.registry import running_registry
from tests.support.tools import conda_program
from tests.support.wheels import make_wheel
from tests.support.workspace import Workspace

ID = "onnxruntime1.23.2-cuda12.8-py3.12"
MODEL = "Xenova/all-MiniLM-L6-v2"
SERVER = f"""
import json, os, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy, onnxruntime
from acme_scores import cosine
from huggingface_hub import hf_hub_download
from textkit import sentences_in
from tokenizers import Tokenizer

GREETING = "first"

def main():
    tokenizer = Tokenizer.from_file(hf_hub_download("{MODEL}", "tokenizer.json"))
    weights = hf_hub_download("{MODEL}", "onnx/model_quantized.onnx")
    model = onnxruntime.InferenceSession(weights, providers=["CPUExecutionProvider"])

    def embed(text):
        ids = numpy.array([[each for each in tokenizer.encode(text).ids if each]])
        inputs = dict(input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0)
        return model.run(None, inputs)[0][0].mean(axis=0)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            first, *rest = sentences_in(self.rfile.read(int(self.headers["Content-Length"])))
            scores = [cosine(embed(first), embed(other)) for other in rest]
            self.send_response(200)
            self.end_headers()
            answer = dict(scores=scores, uid=os.getuid(), greeting=GREETING)
            self.wfile.write(json.dumps(answer).encode())

    HTTPServer(("0.0.0.0", int(sys.argv[1])), Handler).serve_forever()
"""
CLIENT = """
import time, urllib.request
text = b"A cat sleeps. The kitten is napping. Interest rates rose"
for attempt in range(600):
    try:
        print(urllib.request.urlopen("http://127.0.0.1:8000", text).read().decode())
        break
    except OSError:
        time.sleep(0.2)
"""
COSINE = "def cosine(a, b): return float(a @ b / (a @ a * (b @ b)) ** 0.5)"


@pytest.fixture
def registry(engine):
    with running_registry() as running:
        yield running


@pytest.fixture
def private_index(tmp_path):
    make_wheel(tmp_path / "wheels", "acme-scores", "1.0", {"acme_scores.py": COSINE})
    with serve_index(tmp_path / "wheels", password=secrets.token_hex(12), pass_on=False) as index:
        yield index


@pytest.fixture
def matrix_in(engine):
    made = []

    def write(folder, variables=None, **settings):
        write_files(folder, {"matrix.yaml": yaml.safe_dump(settings)})
        made.append(Workspace(folder, variables or {}, settings["repository"]))
        return made[-1]

    yield write
    for workspace in made:
        workspace.remove_images(engine)


def write_monorepo(folder, index, env):
    """A uv workspace, whose service needs a sibling and a private wheel. Return the service."""
    root = (
        "[tool.uv.workspace]\nmembers = ['libs/*', 'services/*']\n"
        "[tool.uv.sources]\ntextkit = {workspace = true}\nacme-scores = {index = 'acme'}\n"
        f"[[tool.uv.index]]\nname = 'acme'\nurl = '{index.url}'\nexplicit = true\n"
    )
    needs = ("textkit", "acme-scores", "tokenizers<0.23", "huggingface-hub", "numpy")
    more = "requires-python = '==3.12.*'\nscripts.embed = 'embed:main'"
    files = {
        "pyproject.toml": root,
        "libs/textkit/pyproject.toml": pyproject("textkit"),
        "libs/textkit/src/textkit.py": "def sentences_in(data): return data.decode().split('. ')",
        "services/embed/pyproject.toml": pyproject("embed", *needs, more=more),
        "services/embed/src/embed.py": SERVER,
    }
    write_files(folder, files)
    python = conda_program("python=3.12") / "bin/python"
    command = [find_uv_bin(), "lock", "--no-python-downloads", f"--python={python}"]
    subprocess.run(command, cwd=folder, env=child_environment(load_site()) | env, check=True)
    commit(folder, {})
    return folder / "services/embed"


def published(name):
    reference = Reference.parse(name)
    return Registry(reference, Site()).read_image(reference.version)


def answer_of(name, engine):
    """Start the service with no network, and ask it from inside its container."""
    docker("pull", name)
    container = docker("run", "--detach", "--network=none", name).stdout.strip()
    try:
        said = docker("exec", container, "python", "-c", CLIENT).stdout
        assert said, docker("logs", container).stderr
        return json.loads(said)
    finally:
        docker("rm", "--force", container)
        engine.remove_image(name)


def stored_in(registry, texts):
    """Search every file that the registry stores, with layers unpacked. Return the texts found."""
    found = set()
    chunks, _ = registry.container.get_archive("/data")
    with tarfile.open(fileobj=as_stream(iter(chunks)), mode="r|") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            stream, end = archive.extractfile(member), b""
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = gzip.open(stream)  # noqa: SIM115
            while chunk := stream.read(CHUNK):
                found.update(text for text in texts if text in end + chunk)
                end = chunk[-100:]
    return found


def test_a_team_publishes_builds_promotes_and_rolls_back(
    tmp_path, registry, private_index, matrix_in, engine
):
    staging, production = f"{registry.host}/staging", f"{registry.host}/production"
    axes = {"framework": "onnxruntime==1.23.2", "cuda": "12.8", "python": "3.12"}
    platform = {"repository": f"{registry.host}/base", "matrix": axes, "user": "app", "slim": True}
    matrix_in(tmp_path / "base", release="1.0.0", **platform).build("--push")
    base = f"{registry.host}/base:{ID}-1.0.0"

    token = secrets.token_hex(12)
    env = {"UV_INDEX_ACME_USERNAME": USER, "UV_INDEX_ACME_PASSWORD": private_index.password}
    folder = write_monorepo(tmp_path / "monorepo", private_index, env)
    step = 'mkdir -p /opt/licence/bin && echo "echo ${#LICENCE_KEY}" > /opt/licence/bin/length'

    def release(version):
        service = matrix_in(
            folder,
            env | {"LICENCE_KEY": token},
            repository=staging,
            release=version,
            base=base,
            project=".",
            packages={"requirements": ["pyproject.toml"]},
            files=[{"source": f"hf://{MODEL}", "include": ["*.json", "*quantized.onnx"]}],
            secrets=["LICENCE_KEY"],
            steps=[{"run": f"{step} && chmod +x /opt/licence/bin/*", "before": "project"}],
            env={"PATH": "/opt/licence/bin:$PATH"},
            tests=['test "$(length)" = 24 && ! command -v g++'],
            entrypoint="embed",
            command=["8000"],
            ports=[8000],
            tags=["stable"],
        )
        result = service.build("--push")[ID]
        service.run("promote", staging, production, "--release", version)
        assert published(f"{production}:stable").digest == result["digest"]
        return service, result

    service, first = release("1.0.0")
    answer = answer_of(f"{production}:stable", engine)
    related, unrelated = answer["scores"]
    assert related > 0.5 > 0.2 > unrelated
    assert answer["uid"] != 0
    assert answer["greeting"] == "first"

    of_base, of_service = (list(published(n).blobs.values()) for n in (base, f"{staging}:{ID}"))
    assert of_service[: len(of_base)] == of_base
    assert first["uploaded"] < sum(blob.size for blob in of_service[len(of_base) :]) + 10**6
    sbom = json.loads(service.run("sbom", f"{production}:stable").stdout)
    names = {component["name"] for component in sbom["components"]}
    assert {"onnxruntime-gpu", "python", "libc6", "acme-scores", "textkit", MODEL} <= names

    commit(tmp_path / "monorepo", {"services/embed/src/embed.py": SERVER.replace('"first"', "2")})
    _, second = release("1.1.0")
    assert 0 < second["uploaded"] < 10**6
    assert published(f"{production}:{ID}-1").labels["org.opencontainers.image.version"] == "1.1.0"
    assert answer_of(f"{production}:stable", engine)["greeting"] == 2

    service.run("promote", production, "--release", "1.0.0")
    for tag in ("stable", ID, f"{ID}-1"):
        assert published(f"{production}:{tag}").digest == first["digest"]
    assert published(f"{production}:{ID}-1.1.0").digest == second["digest"]
    assert answer_of(f"{production}:stable", engine)["greeting"] == "first"

    # The code and the name of the secret are there, which shows that the search can find things.
    present = {b"def sentences_in", b"LICENCE_KEY"}
    assert (
        stored_in(registry, {*present, token.encode(), private_index.password.encode()}) == present
    )
