"""A small uv project, from `init` to a few steps of fine-tuning."""

import json
import os
import subprocess
import tomllib

from packaging.utils import canonicalize_name
from uv import find_uv_bin

from imagebuild.site.network import child_environment
from imagebuild.site.settings import load_site
from tests.support.git import pyproject, write_files
from tests.support.tools import conda_program
from tests.support.workspace import TORCH_ID, Workspace

TUNE = """
import json
from importlib.metadata import distributions

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

def main():
    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name)
    batch = AutoTokenizer.from_pretrained(name)("A matrix becomes an image.", return_tensors="pt")
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for _ in range(5):
        loss = model(**batch, labels=batch["input_ids"]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(json.dumps({"losses": losses, "versions": {d.name: d.version for d in distributions()}}))
"""


def test_a_uv_project_fine_tunes_a_model_on_its_locked_versions(tmp_path, engine):
    more = "requires-python = '==3.12.*'\nscripts.tune = 'tuner:main'"
    project = pyproject("tuner", "torch==2.8.0", "transformers", more=more)
    folder = write_files(
        tmp_path / "tuner", {"pyproject.toml": project, "src/tuner/__init__.py": TUNE}
    )
    site = load_site()
    # A date in the past, so that the lock's versions are not simply the newest.
    options = ["--no-python-downloads", "--no-build", "--exclude-newer=2025-10-01"]
    python = conda_program("python=3.12") / "bin/python"
    command = [find_uv_bin(), "lock", *options, f"--python={python}"]
    subprocess.run(command, cwd=folder, env=child_environment(site), check=True)

    workspace = Workspace(folder, repository="tuner")
    try:
        workspace.run("init")
        assert list(workspace.build()) == [TORCH_ID]
        passed = [f"--env={name}" for name in os.environ if name.startswith("HF_")]
        trust = [f"--volume={site.ca_bundle}:/ca.pem:ro", "--env=REQUESTS_CA_BUNDLE=/ca.pem"]
        result = json.loads(workspace.run("run", TORCH_ID, *passed, *trust, "--", "tune").stdout)
    finally:
        workspace.run("clean", "*", status=None)

    assert result["losses"][-1] < result["losses"][0] / 2
    installed = {canonicalize_name(name): version for name, version in result["versions"].items()}
    packages = tomllib.loads((folder / "uv.lock").read_text())["package"]
    locked = {package["name"]: package["version"] for package in packages}
    assert installed.keys() - locked.keys() == {"pip"}
    assert locked.keys() - installed.keys() <= {"colorama"}  # for Windows
    assert {name: installed.get(name, version) for name, version in locked.items()} == locked
