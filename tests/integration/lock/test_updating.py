import hashlib
import json
import os
import signal
import subprocess
import time

import pytest

from imagebuild.fetch.downloads import fetch_file
from imagebuild.model.errors import NetworkError
from imagebuild.site.settings import load_site
from tests.support.cli import COMMAND
from tests.support.index import USER, serve_index
from tests.support.wheels import make_wheel
from tests.support.workspace import TORCH_ID


def test_the_command_locks_checks_offline_and_notices_a_stale_lock(project):
    run = project.workspace.run
    assert "does not exist" in run("lock", "--check", status=1).stderr
    assert "9.10.2.21" in run("lock").stdout
    text, asked = project.lock_file.read_text(), len(project.index.requests)
    assert "://" not in text
    assert "127.0.0.1" not in text

    project.write(release="2.0.0", runtime={"shm_size": "1g"}, tests=["true"], env={"A": "b"})
    run("lock", "--check")
    project.write(packages={"pip": ["six"]})
    assert f"{TORCH_ID} has other inputs" in run("lock", "--check", status=1).stderr
    assert (project.lock_file.read_text(), len(project.index.requests)) == (text, asked)


def test_every_file_has_its_true_hash_and_size(project):
    image = project.image()
    for file in (*image.wheels, *image.clients):
        data = (project.index.folder / file.filename).read_bytes()
        assert (file.sha256, file.size) == (hashlib.sha256(data).hexdigest(), len(data))
    assert {file.name for file in image.clients} == {"uv", "py-rattler"}
    assert "pip" in project.versions(image)
    assert "pip" not in {file.name for file in image.python}
    assert (image.stack.cuda, image.stack.python[:5], image.compiler) == ("12.8.1", "3.12.", ())


def test_only_upgrade_moves_a_pin_that_still_fits(project):
    project.lock()
    text = project.lock_file.read_text()
    project.publish("numpy", "2.3.0")
    project.publish("six", "1.0")
    project.lock()
    assert project.lock_file.read_text() == text

    assert project.write(packages={"pip": ["six"]}).versions()["numpy"] == "2.2.0"
    assert project.write({"cudnn": "9.12"}).versions()["numpy"] == "2.2.0"
    assert project.versions(project.image(upgrade=True))["numpy"] == "2.3.0"
    assert any("numpy 2.2.0 -> 2.3.0" in line for line in project.said)


def test_a_new_cell_is_resolved_alone_and_a_removed_one_goes(project):
    before = project.image()
    project.said.clear()
    assert project.write({"nccl": ["auto", "2.28"]}).lock().images[TORCH_ID] == before
    assert [line for line in project.said if line.startswith("Resolving")] == [
        "Resolving torch2.8.0-cuda12.8-nccl2.28-py3.12"
    ]
    assert project.write().image() == before
    assert "2.28.9" not in project.lock_file.read_text()


def test_a_source_that_fails_leaves_the_lock_whole(project, monkeypatch):
    project.lock()
    text = project.lock_file.read_text()
    wheel = project.publish("six", "1.0")
    project.index.faults[wheel.name] = [500] * 50
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    result = project.write(packages={"pip": ["six"]}).workspace.run("lock", status=3)
    assert result.stderr.count("error:") == 1
    assert wheel.name in result.stderr  # uv does not always get as far as naming the status
    assert project.lock_file.read_text() == text
    assert sorted(path.name for path in project.workspace.folder.iterdir()) == [
        "matrix.lock",
        "matrix.yaml",
    ]


def test_a_signal_ends_a_stalled_run_and_the_next_one_finishes(project):
    project.lock()
    text = project.lock_file.read_text()
    wheel = project.publish("six", "1.0")
    project.index.faults[wheel.name] = ["stall"] * 50
    project.write(packages={"pip": ["six"]})
    patient = os.environ | {"UV_HTTP_TIMEOUT": "600"}
    with subprocess.Popen([*COMMAND, "lock"], cwd=project.workspace, env=patient) as run:
        while run.poll() is None and not project.index.downloads(wheel.name):
            time.sleep(0.05)
        run.terminate()
        assert run.wait(60) == 128 + signal.SIGTERM
    assert project.lock_file.read_text() == text
    project.index.faults.clear()
    assert project.versions()["six"] == "1.0"


def test_two_runs_at_once_resolve_once(project):
    project.lock()
    project.write({"cudnn": ["auto", "9.12"]})
    options = {"cwd": project.workspace, "text": True, "stderr": subprocess.PIPE}
    runs = [subprocess.Popen([*COMMAND, "lock"], **options) for _ in range(2)]
    said = "".join(run.communicate()[1] for run in runs)
    assert [run.returncode for run in runs] == [0, 0]
    assert said.count("Resolving") == 1


def test_a_private_mirror_gives_the_same_lock(project, tmp_path, monkeypatch):
    project.lock()
    text = project.lock_file.read_text()
    project.lock_file.unlink()
    settings = tmp_path / "settings.yaml"
    monkeypatch.setenv("IMAGEBUILD_SETTINGS", str(settings))
    with serve_index(project.index.folder, password="hunter2", tls=True, pass_on=False) as mirror:
        settings.write_text(f"version: 1\nca: {mirror.ca}\n")

        def log_in(password):
            address = mirror.url.replace("://", f"://{USER}:{password}@")
            monkeypatch.setenv("IMAGEBUILD_PYTHON_INDEX", address)

        log_in("hunter3")
        with pytest.raises(NetworkError, match="401") as caught:
            project.lock()
        assert "hunter" not in caught.value.message
        log_in("hunter2")
        project.lock()
    assert project.lock_file.read_text() == text


def test_the_hosts_uv_settings_do_not_reach_the_lock(project, tmp_path, monkeypatch):
    (tmp_path / "overrides.txt").write_text("nvidia-nccl-cu12==2.28.9")
    monkeypatch.setenv("UV_OVERRIDE", str(tmp_path / "overrides.txt"))
    assert project.image().stack.nccl == "2.27.3"


def test_mirrors_may_be_folders_and_a_vendors_may_be_one_page(project, tmp_path, monkeypatch):
    for wheel in project.index.folder.iterdir():
        page = tmp_path / "simple" / wheel.name.split("-")[0].replace("_", "-") / "index.html"
        page.parent.mkdir(parents=True, exist_ok=True)
        with page.open("a") as stream:
            stream.write(f'<a href="../../index/{wheel.name}">{wheel.name}</a>')
    torch = make_wheel(tmp_path, "torch", "2.8.0+cu126", requires=project.torch_pins("12.6"))
    (tmp_path / "stable.html").write_text(f'<a href="{torch.name}">cu126/{torch.name}</a>')
    vendors = f"{{pytorch-cu126: '{tmp_path.as_uri()}/stable.html'}}"
    (tmp_path / "settings.yaml").write_text(f"version: 1\nmirrors: {{vendors: {vendors}}}")
    monkeypatch.setenv("IMAGEBUILD_SETTINGS", str(tmp_path / "settings.yaml"))
    monkeypatch.setenv("IMAGEBUILD_PYTHON_INDEX", (tmp_path / "simple").as_uri())
    wheels = {file.name: file for file in project.write({"cuda": "12.6"}).image().wheels}
    assert not project.index.requests

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert fetch_file(wheels["torch"], load_site()).read_bytes() == torch.read_bytes()
    assert fetch_file(wheels["numpy"], load_site()).stat().st_size == wheels["numpy"].size


def test_a_released_lock_is_kept_until_it_is_next_written(project):
    image = project.image()
    released = project.lock_file.read_text().replace('"version": 2', '"version": 1')
    project.lock_file.write_text(released)
    project.publish("numpy", "2.3.0")
    project.lock()
    assert project.lock_file.read_text() == released
    assert project.write({"nccl": ["auto", "2.28"]}).lock().images[TORCH_ID] == image
    assert json.loads(project.lock_file.read_text())["version"] == 2
    assert '"format"' not in project.lock_file.read_text()


def test_a_fault_is_named_and_mended_without_moving_other_pins(project):
    image = project.write(addons=["devel"]).image()
    document = json.loads(project.lock_file.read_text())
    locked = document["images"][TORCH_ID]
    locked["wheels"] = [key for key in locked["wheels"] if "ninja" not in key]
    project.lock_file.write_text(json.dumps(document))
    project.publish("numpy", "2.3.0")
    assert f"{TORCH_ID} lacks ninja" in project.workspace.run("lock", "--check", status=1).stderr
    assert project.image() == image


def test_a_new_lock_is_current_under_allow(project):
    axes = {"framework": ["torch==2.8.0", "onnxruntime==1.23.2"], "cudnn": "9.12"}
    lock = project.write(axes, targets={"gpus": ["V100"]}, allow=["gpu-arch-unsupported"]).lock()
    assert [image.stack.cudnn for image in lock.images.values()] == ["9.12.0.46"] * 2
