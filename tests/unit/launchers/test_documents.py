import re
import subprocess
from collections import Counter

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from imagebuild.launchers import RUNTIMES, launcher_files
from imagebuild.launchers.launch import Launch
from imagebuild.model.errors import InputError
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.service import Service
from imagebuild.model.sizes import MIB
from tests.support.cli import ROOT
from tests.support.workspace import TORCH_ID

SERVER = Service(("serve",), ports=("8000",))
TEXTS = st.text() | st.text("$(){}#:'\"\\\n\r a数")


def main_file(runtime, launch):
    return next(iter(launcher_files(runtime, launch).values())).data.decode()


def pod(launch):
    return yaml.safe_load(main_file("kubernetes", launch))["spec"]["template"]["spec"]


@given(TEXTS)
def test_the_kubelet_would_restore_any_text(text):
    [argument] = pod(Launch("i:1", "n", command=(text,)))["containers"][0]["args"]

    assert re.sub(r"\$\$|\$\(", lambda m: "$" if m[0] == "$$" else "expanded", argument) == text


@given(TEXTS)
def test_compose_would_restore_any_text(text):
    document = yaml.safe_load(main_file("compose", Launch("i:1", "n", command=(text,))))

    [argument] = document["services"]["main"]["command"]
    assert re.sub(r"\$\$?", lambda m: "$" if m[0] == "$$" else "expanded", argument) == text


@given(TEXTS)
def test_no_text_adds_a_spark_setting(text):
    def keys(value):
        lines = re.split(
            "[\r\n]", main_file("spark", Launch("i:1", "n", variables=(("A", value),)))
        )
        return [line.partition("=")[0] for line in lines]

    assert keys(text) == keys("plain")


def test_kubernetes_gets_its_own_units_and_names():
    launch = Launch("i:1", "Torch2.8_" + "x" * 100, RuntimeNeeds(shm_size=1536 * MIB, gpus="none"))

    job = yaml.safe_load(main_file("kubernetes", launch))

    assert job["metadata"]["name"] == "torch2-8-" + "x" * 54
    assert pod(launch)["volumes"][0]["emptyDir"]["sizeLimit"] == "1536Mi"
    [container] = pod(launch)["containers"]
    assert "resources" not in container
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in container["env"]


def test_all_launchers_fit_in_one_folder_and_say_who_wrote_them():
    files = [pair for r in RUNTIMES for pair in launcher_files(r, Launch("i:1", "torch")).items()]

    assert max(Counter(name for name, _ in files).values()) == 1
    assert all(b"Written by imagebuild" in file.data for _, file in files)


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "../up"},
        {"name": "a\n#SBATCH --x"},
        {"image": "--privileged"},
        {"variables": (("A;id", "1"),)},
    ],
)
def test_what_is_not_quoted_is_checked(settings):
    with pytest.raises(InputError):
        Launch(**{"image": "i:1", "name": "n"} | settings)


def test_services_on_one_stack_have_their_own_names():
    def name(repository, id_, **more):
        launch = Launch(f"ghcr.io/{repository}:{id_}", id_, service=SERVER, **more)
        [same] = {
            d["metadata"]["name"] for d in yaml.safe_load_all(main_file("kubernetes", launch))
        }
        return same

    assert name("acme/api", "cuda12.8-py3.12") == "api-cuda12-8-py3-12"
    assert name("acme/api", "mine", has_own_name=True) == "mine"
    long_names = {name("a" * 60, f"cuda12.8-py3.12-{end}") for end in ("api", "worker")}
    assert [len(each) for each in long_names] == [63, 63]


@pytest.mark.parametrize("runtime", ["compose", "kubernetes", "spark"])
def test_a_runtime_that_cannot_ask_its_engine_names_the_limit_on_open_files(runtime):
    assert re.search(r"nofile[:=] ?524288", main_file(runtime, Launch("i:1", "n")), re.IGNORECASE)


def test_our_images_raise_that_limit_by_themselves():
    entrypoint = ROOT / "dockerfiles" / TORCH_ID / "scripts/entrypoint.sh"
    command = ["prlimit", "--nofile=1024:4096", "sh", entrypoint, "sh", "-c", "ulimit -Sn"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "4096\n"
