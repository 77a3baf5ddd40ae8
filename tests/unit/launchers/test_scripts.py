"""Any text reaches the runtime as it was typed. The shell is real; the runtimes take notes."""

import csv
import io
import os
import resource
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from imagebuild.launchers import launcher_files
from imagebuild.launchers.launch import Launch, Mount
from imagebuild.model.errors import InputError
from imagebuild.model.layout import ENTRYPOINT
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.service import Service
from tests.support.hosts import write_program

PIECES = [*" '\"$`\\,:;#*%=\n-a数", "$(touch hacked)", "${HOME}", "{{ 1 }}", "\n#SBATCH --x\n"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
NOTE = r"""printf '%s\0' "$@" > "$NOTES/${0##*/}"
printf %s "$APPTAINERENV_TEXT$TEXT" > "$NOTES/text" """
STAND_INS = {
    "docker": NOTE,
    "podman": NOTE,
    "apptainer": NOTE,
    "srun": f'{NOTE}; while [ "$1" != bash ]; do shift; done; exec "$@"',
    "train": NOTE,
}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    for name, text in STAND_INS.items():
        env = write_program(folder, name, f"#!/bin/sh\n{text}\n")
    return env


def run(runtime, launch, env, *arguments, folder_name="work"):
    """The arguments that each stand-in last got, the variable TEXT, and the working folder."""
    [script] = launcher_files(runtime, launch).values()
    with tempfile.TemporaryDirectory() as name:
        notes, work = Path(name), Path(name, folder_name)
        work.mkdir()
        write_program(notes, "script", script.data.decode())
        env = os.environ | env
        command = [notes / "script", *arguments]
        subprocess.run(
            command,
            env=env | {"NOTES": name, "XDG_CACHE_HOME": name},
            cwd=work,
            check=True,
            capture_output=True,
        )
        assert list(work.iterdir()) == []
        noted = {n: (notes / n).read_bytes().decode() for n in STAND_INS if (notes / n).exists()}
        calls = {n: text.split("\0")[:-1] for n, text in noted.items()}
        return calls, (notes / "text").read_bytes().decode(), str(work)


def values_of(flag, words):
    return [words[n + 1] for n, word in enumerate(words[:-1]) if word == flag]


def mounted(words):
    records = (next(csv.reader(io.StringIO(v, newline=""))) for v in values_of("--mount", words))
    return [(r[1].removeprefix("source="), r[2].removeprefix("destination=")) for r in records]


def awkward_launch(text, words):
    mounts, variables = (Mount(f"/{text}", f"/in/{text}"),), (("TEXT", text),)
    return Launch(
        f"i{text}.sif", "n", command=("train", *words), mounts=mounts, variables=variables
    )


@pytest.mark.parametrize("engine", ["docker", "podman"])
@settings(max_examples=15)
@given(text=TEXTS, words=st.lists(TEXTS, max_size=3))
def test_engine_scripts(stand_ins, engine, text, words):
    launch = awkward_launch(text, words)

    calls, _, folder = run(engine, launch, stand_ins, folder_name=f"w{text}")

    called = calls[engine]
    assert called[-len(words) - 2 :] == [launch.image, "train", *words]
    assert {(folder, "/workspace"), (f"/{text}", f"/in/{text}")} < {*mounted(called)}
    assert f"TEXT={text}" in values_of("--env", called)


@pytest.mark.parametrize("runtime", ["apptainer", "slurm"])
@settings(max_examples=15)
@given(text=TEXTS, words=st.lists(TEXTS, max_size=3))
def test_cluster_scripts(stand_ins, runtime, text, words):
    launch = awkward_launch(text, words)

    calls, variable, _ = run(runtime, launch, stand_ins)

    assert calls["apptainer"][-len(words) - 2 :] == [launch.image, "train", *words]
    assert mounted(calls["apptainer"]) == [(f"/{text}", f"/in/{text}")]
    assert variable == text


def test_an_engine_that_grants_everything_is_asked_for_everything(stand_ins):
    called = run("docker", Launch("image:1", "n"), stand_ins, "a b")[0]["docker"]

    assert "nvidia.com/gpu=all" in values_of("--device", called)  # CDI comes before the hook
    assert "--gpus" not in called
    assert values_of("--shm-size", called) == ["8g"]
    assert sorted(values_of("--ulimit", called)) == ["memlock=-1", "stack=67108864"]
    assert not {"--privileged", "--ipc", "--network", "--tty"} & set(called)
    assert called[-2:] == ["image:1", "a b"]


def test_the_hook_serves_where_there_is_no_cdi(tmp_path):
    docker = f"#!/bin/sh\n{NOTE}\ncase $* in *nvidia.com*) echo unresolvable; exit 125; esac\n"

    calls, _, _ = run("docker", Launch("i:1", "n"), write_program(tmp_path, "docker", docker))

    assert values_of("--gpus", calls["docker"]) == ["all"]


@pytest.mark.parametrize(
    ("refusal", "network"), [("failed to add the host (veth1)", ["host"]), ("out of memory", [])]
)
def test_only_a_fault_of_the_network_opens_the_hosts(tmp_path, refusal, network):
    docker = f"#!/bin/sh\n{NOTE}\ncase $* in *absent*) echo '{refusal}'; exit 125; esac\n"

    calls, _, _ = run("docker", Launch("i:1", "n"), write_program(tmp_path, "docker", docker))

    assert values_of("--network", calls["docker"]) == network


def test_pyxis(stand_ins):
    launch = Launch(
        "nvcr.io/acme/ml:1",
        "n",
        RuntimeNeeds(),
        mounts=(Mount("/数据$", "/data", read_only=True),),
        variables=(("TEXT", "it's $5"),),
        pyxis=True,
    )

    calls, variable, folder = run("slurm", launch, stand_ins, "train", ":", "a b")

    assert "--container-image=nvcr.io#acme/ml:1" in calls["srun"]
    assert f"--container-mounts={folder}:{folder},/数据$:/data:ro" in calls["srun"]
    assert "--container-env=IMAGEBUILD_LAUNCHED,TEXT" in calls["srun"]
    assert (calls["train"], variable) == ([":", "a b"], "it's $5")


@pytest.mark.parametrize(("runtime", "pyxis"), [("slurm", True), ("spark", False)])
def test_a_path_that_a_runtime_cannot_spell_is_refused(runtime, pyxis):
    launch = Launch("i:1", "n", mounts=(Mount("/a,/etc", "/b"),), pyxis=pyxis)

    with pytest.raises(InputError, match="cannot mount"):
        launcher_files(runtime, launch)


def test_pyxis_keeps_the_hosts_compilers_out_and_raises_open_files(stand_ins):
    host = dict.fromkeys(["CC", "CUDA_HOME", "PYTHONPATH", "LD_LIBRARY_PATH"], "/host")
    launch = Launch("i:1", "n", variables=(("CC", "mine"),), pyxis=True)
    script = 'train "$CC" "$CUDA_HOME$PYTHONPATH$LD_LIBRARY_PATH" "$(ulimit -Sn)"'
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1000, hard))
    try:
        calls, _, _ = run("slurm", launch, stand_ins | host, "sh", "-c", script)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

    assert calls["train"] == ["mine", "", str(min(hard, 524288))]


def test_an_old_enroot_is_not_given_zstd(stand_ins, tmp_path):
    def run_with(version):
        write_program(tmp_path, "enroot", f"#!/bin/sh\necho {version}\n")
        env = {"PATH": f"{tmp_path}:{stand_ins['PATH']}"}
        return run("slurm", Launch("i:1", "n", pyxis=True, needs_zstd=True), env, "train")[0]

    assert "train" in run_with("4.0.1")
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run_with("3.5.0")
    assert b"zstd" in failure.value.stderr


def test_an_entry_point_runs_under_torchrun_and_a_module_bypasses_it(stand_ins):
    service = Service(("default",), entrypoint=("python", "app.py"))
    launch = Launch("i.sif", "n", service=service, torchrun=True)

    called = run("slurm", launch, stand_ins | {"SLURM_JOB_ID": "1"})[0]["apptainer"]

    after = called[called.index("i.sif") + 1 :]
    assert (called[0], after[:2]) == ("exec", [ENTRYPOINT, "torchrun"])
    assert after[-3:] == ["python", "app.py", "default"]
    assert run("apptainer", launch, stand_ins)[0]["apptainer"][0] == "run"
    assert b"apptainer exec" in launcher_files("module", launch)["wrappers/n/in-image"].data
