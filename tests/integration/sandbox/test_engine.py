"""Images go into and come out of real engines of each kind, and commands run in them."""

import json
import os
import pty
import random
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import pytest

from imagebuild.engine.client import Engine
from imagebuild.engine.connecting import connect_engine
from imagebuild.engine.containers import LABEL, EngineSandbox
from imagebuild.engine.ledger import temporary_repository
from imagebuild.engine.loading import EngineImages, NotLoadedError
from imagebuild.engine.sandbox import Command, NoSuchProgramError, NotStartedError
from imagebuild.model.claims import MADE_LABEL
from imagebuild.model.errors import FailedError, InputError, NetworkError
from imagebuild.model.locked import LockedFile
from imagebuild.oci import tars
from imagebuild.oci.image import Image
from imagebuild.oci.manifests import digest_of
from imagebuild.oci.store import Store, zstd_name
from imagebuild.oci.streams import Effort, inflated
from tests.support.engines import running_engine
from tests.support.podman import podman_in
from tests.support.small_image import load, own_namespace, small_image

BULK = 300_000  # more than an archive that holds no layer
SECRET = "s3cr3t-" * 3
OTHER_ENGINES = [pytest.param(n, marks=pytest.mark.extended) for n in ("containerd", "podman")]


@pytest.fixture(scope="module", params=["classic", *OTHER_ENGINES])
def running(request):
    """The classic engine has no network, like one on another machine."""
    with ExitStack() as scope:
        patch = scope.enter_context(pytest.MonkeyPatch.context())
        if request.param == "podman":
            home = scope.enter_context(tempfile.TemporaryDirectory(prefix="podman-"))
            env = podman_in(Path(home), "overlay") | {"IMAGEBUILD_ENGINE": "podman"}
            scope.callback(subprocess.run, ["umount", f"{home}/store/overlay"], capture_output=True)
        elif request.param == "classic":
            env = scope.enter_context(running_engine("20", isolated=True)).env
        else:
            env = scope.enter_context(running_engine("28")).env
        for name, value in (env | {"ftp_proxy": "http://127.0.0.1:9"}).items():
            patch.setenv(name, value)
        yield connect_engine("podman" if request.param == "podman" else "docker")


@dataclass
class Bench:
    engine: Engine
    store: Store
    images: EngineImages
    folder: Path
    sent: list  # the size of each archive that the engine got

    def layer(self, **files):
        entries = (b"".join(tars.file_entry(name, len(d), [d])) for name, d in files.items())
        return self.store.keep_tar([*entries, tars.END])

    def bulk(self):
        return self.layer(bulk=random.Random(secrets.token_hex()).randbytes(BULK))

    def wheel(self):
        """A layer whose bytes are all in a file that the store must fetch, as a wheel's are."""
        layer, name = self.bulk(), secrets.token_hex(4)
        shutil.copy(self.store.path_of(layer.own_file), self.folder / name)
        wheel = LockedFile(name, "1", name, layer.digest, layer.size)
        return replace(layer, wheels=(wheel,), pieces=[(1, 0, layer.size)])

    def image(self, *layers, **settings):
        """Busybox, and these layers."""
        layers = (self.store.keep_tar(inflated(small_image().layers[0].read())), *layers)
        config = {
            "architecture": "amd64",
            "os": "linux",
            "config": {"Env": ["PATH=/usr/bin:/bin"], **settings},
            "rootfs": {"type": "layers", "diff_ids": [layer.diff_id for layer in layers]},
            "history": [{"created": "2000-01-01T00:00:00Z"} for _ in layers],
        }
        return Image(json.dumps(config).encode(), layers)

    def shell(self, image, script, **options):
        return EngineSandbox(self.images).run(image, sh(script, **options))

    def ids(self):
        return {image["Id"] for image in self.engine.api.images(all=True)}

    def leftovers(self):
        return self.engine.api.containers(all=True) + (self.engine.api.volumes()["Volumes"] or [])


@pytest.fixture
def bench(running, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def fetch(wheel):
        if not (tmp_path / wheel.filename).exists():
            raise NetworkError(f"Cannot download {wheel.filename}.")
        return tmp_path / wheel.filename

    def counting(archive):
        size = 0
        for chunk in archive:
            size += len(chunk)
            yield chunk
        sent.append(size)

    sent, try_load, store = [], running.try_load, Store(fetch)
    monkeypatch.setattr(running, "try_load", lambda archive: try_load(counting(archive)))
    bench = Bench(running, store, EngineImages(running, store), tmp_path, sent)
    yield bench
    assert bench.leftovers() == []
    for image_id in bench.ids():
        if running.has_image(image_id):
            running.api.remove_image(image_id, force=True)


def sh(script, **options):
    return Command(("sh", "-c", script), **options)


def kept(bench, image, command, folder="/"):
    """The entries that a command changed by their names, and the bytes of the whole tar."""
    lines, changes = [], bench.folder / "changes.tar"
    with EngineSandbox(bench.images) as sandbox:
        outcome = sandbox.run_keeping(sandbox.load(image), command, folder, changes, lines.append)
    assert outcome.status == 0, lines
    with tarfile.open(changes) as archive:
        entries = {entry.name: entry for entry in archive}
        assert len(entries) == len(archive.getmembers())
    return entries, changes.read_bytes()


@cache
def host_programs(*names):
    """A layer of this host's programs, with their libraries."""
    files = {}
    for name in names:
        files[f"bin/{name}"] = path = shutil.which(name, path="/usr/bin:/bin:/usr/sbin")
        for library in re.findall(r"/\S+", subprocess.check_output(["ldd", path], text=True)):
            files[library.lstrip("/")] = library
    entries = []
    for name, path in sorted(files.items()):
        data = Path(path).read_bytes()
        entries += tars.file_entry(name, len(data), [data], 0o755)
    return b"".join([*entries, tars.END])


def test_an_edit_sends_only_its_layer_and_reading_it_back_saves_nothing(bench, monkeypatch):
    below = bench.wheel(), bench.bulk()
    first = bench.images.write(bench.image(*below, bench.layer(code=b"first")), ["made:1"])
    (bench.folder / below[0].wheels[0].filename).unlink()
    edited = bench.image(*below, bench.layer(code=b"second"))
    later_run = EngineImages(bench.engine, bench.store)

    second = later_run.write(edited, ["made:1", "made:2"])

    assert bench.sent[0] > 2 * BULK > BULK > sum(bench.sent[1:])
    assert sorted(second.tags) == ["made:1", "made:2"]
    assert later_run.find("made:1").id == second.id != first.id
    assert bench.shell(second, "cat /code; wc -c </bulk").stdout == f"second{BULK}\n"
    assert later_run.write(edited, ["made:1"]).id == second.id
    monkeypatch.setattr(bench.engine.api, "get_image", None)
    assert later_run.read(second.id).config == edited.config
    assert all(map(later_run.remove, second.tags))
    assert bench.ids() == {first.id}


def test_a_write_asks_about_one_image_however_many_there_are(bench, monkeypatch):
    below = bench.bulk()
    for number in range(4):
        bench.images.write(bench.image(below, bench.layer(code=bytes([number]))))
    asked, inspect = [], bench.engine.api.inspect_image
    with monkeypatch.context() as patch:
        patch.setattr(bench.engine.api, "images", None)
        patch.setattr(bench.engine.api, "inspect_image", lambda id: asked.append(id) or inspect(id))
        written = bench.images.write(bench.image(below, bench.layer(code=b"last")))
    assert len(set(asked) - {written.id}) == 1


def test_layers_are_sent_again_once_their_images_are_gone(bench, monkeypatch):
    below = bench.wheel()
    images = [bench.image(below, bench.layer(code=code)) for code in (b"1", b"2", b"3", b"4")]
    first, second = (bench.images.write(image) for image in images[:2])
    assert bench.images.remove(second.id)
    third = bench.images.write(images[2])
    assert bench.sent[-1] < BULK  # the first image still has the layer

    assert bench.images.remove(first.id)
    assert bench.images.remove(third.id)
    assert not bench.images.remove(third.id)
    with monkeypatch.context() as patch:  # as if they went just after the question
        patch.setattr(bench.engine, "has_image", lambda _: True)
        fourth = bench.images.write(images[3], ["made:4"])
    assert bench.sent[-2] < BULK < bench.sent[-1]
    assert bench.shell(fourth, "cat /code").stdout == "4"
    assert bench.ids() == {fourth.id}


def test_an_image_is_read_whole_into_an_empty_store(bench):
    twice = bench.layer(note=b"twice")
    image = bench.image(twice, bench.wheel(), twice, Labels={"any": "label"})
    written = bench.images.write(image)
    shutil.rmtree(bench.folder / "cache")

    read = bench.images.read(written.id)

    assert read.config == image.config
    found = [digest_of(b"".join(bench.store.tar_chunks(layer))) for layer in read.layers]
    assert tuple(found) == image.info.diff_ids
    assert bench.images.find(written.id).labels == {"any": "label"}
    with pytest.raises(InputError, match="has no image"):
        bench.images.read(digest_of(b"absent"))


def test_an_image_has_one_size_whichever_engine_holds_it(bench):
    image = bench.image(bench.layer(zeros=bytes(10**7)))

    written = bench.images.write(image)

    assert written.size == bench.images.find(written.id).size == image.info.size
    shutil.rmtree(bench.folder / "cache")  # as if the engine had pulled it
    assert bench.images.find(written.id).size == pytest.approx(image.info.size, rel=0.15)


def test_dockers_snap_is_not_asked_for_what_stops_its_containers(bench, monkeypatch):
    image = bench.images.write(bench.image())
    script = "grep NoNewPrivs /proc/self/status"
    assert bench.shell(image, script).stdout.split()[1] == "1"

    monkeypatch.setitem(bench.engine.info, "OperatingSystem", "Ubuntu Core 24")
    assert bench.shell(image, script).stdout.split()[1] == "0"


def test_an_image_can_rest_on_one_that_the_user_loaded(bench):
    program = bench.engine.program[0]
    base = bench.images.read(bench.images.find(load(small_image(), "theirs:1", engine=program)).id)

    written = bench.images.write(bench.image(base.layers[1], bench.layer(code=b"!")))

    assert bench.shell(written, "cat /image /code").stdout == "foreign!"
    assert bench.engine.has_containerd_store or sum(bench.sent) < BULK


def test_a_refused_layer_or_a_lost_wheel_is_named_and_moves_no_tag(bench):
    good = bench.images.write(bench.image(), ["made:1"])
    lost = bench.wheel()
    (bench.folder / lost.wheels[0].filename).unlink()
    broken = bench.store.keep_tar([b"no tar" * 1000])

    with pytest.raises(NotLoadedError, match="did not take"):
        bench.images.write(bench.image(broken), ["made:1"])
    with pytest.raises(NetworkError, match=lost.wheels[0].filename):
        bench.images.write(bench.image(lost), ["made:1"])

    assert bench.ids() == {good.id} == {bench.images.find("made:1").id}


def test_threads_and_runs_that_write_at_once_send_a_shared_layer_once(bench):
    shared = bench.wheel(), bench.wheel()
    base = bench.images.write(bench.image())
    bench.sent.clear()
    writers = [bench.images, bench.images, EngineImages(bench.engine, bench.store)]
    images = [bench.image(*shared, bench.layer(code=code)) for code in (b"a", b"b", b"c")]

    with ThreadPoolExecutor(3) as pool:
        written = list(pool.map(EngineImages.write, writers, images))

    assert 2 * BULK < sum(bench.sent) < 3 * BULK
    assert [bench.shell(image, "cat /code").stdout for image in written] == ["a", "b", "c"]
    assert bench.ids() == {base.id, *(image.id for image in written)}


def test_a_growing_image_is_sent_once_and_only_what_was_written_stays(bench, monkeypatch):
    monkeypatch.setattr("imagebuild.engine.staging._STEP", BULK)
    layers = [bench.wheel() for _ in range(3)]
    lower = bench.images.write(bench.image())
    bench.sent.clear()
    monkeypatch.setattr(Engine, "is_local", False)  # so that it gets the layers compressed
    final = bench.image(*layers, bench.layer(code=b"last"))

    with EngineSandbox(bench.images) as sandbox:
        for count, layer in enumerate(layers, 1):
            with sandbox.intake() as intake:
                intake.write(b"".join(bench.store.tar_chunks(layer)))
                intake.finish(layer)
            if bench.engine.has_containerd_store:  # the intake has all that it needs
                (bench.folder / layer.wheels[0].filename).unlink()
            sandbox.prepare(bench.image(*layers[:count]))
        loaded = sandbox.load(final)
        assert sandbox.run(loaded, sh("cat /code")).stdout == "last"
        temporary = bench.images.find(loaded.id)
        assert temporary.labels[MADE_LABEL] == "stack"
        assert temporary_repository() in temporary.tags[0]
        written = bench.images.write(final)

    assert [size // BULK for size in bench.sent] == [1, 1, 1, 0, 0]
    assert bench.ids() == {lower.id, written.id}
    assert bench.shell(written, "cat /code").stdout == "last"
    assert not any(bench.store.find_file(zstd_name(n.diff_id, Effort.QUICK)) for n in layers)
    with EngineSandbox(bench.images) as sandbox:
        sandbox.prepare(final)
        assert bench.images.write(final).id == written.id
    assert len(bench.sent) == 5


def test_a_block_that_fails_leaves_no_image_and_no_intake(bench):
    def fail():
        with EngineSandbox(bench.images) as sandbox, sandbox.intake() as intake:
            intake.write(b"half a layer")
            sandbox.load(bench.image())
            raise FailedError("a step failed")

    with pytest.raises(FailedError, match="a step failed"):
        fail()
    assert bench.ids() == set()
    assert not list((bench.folder / "cache").rglob("layer"))


def test_a_command_gets_what_it_asks_for_and_nothing_of_the_host(bench, monkeypatch):
    (bench.folder / "given").mkdir()
    (bench.folder / "given/note").write_text("lent")
    check = {"Test": ["CMD-SHELL", "touch /tmp/checked"], "Interval": 1_000_000}
    image = bench.image(Entrypoint=["false"], Cmd=["more"], Healthcheck=check)
    script = """cat /run/given/note; echo; id -u; hostname; ulimit -s; echo "$TEXT$ftp_proxy$*"
        df -Pk /dev/shm | awk 'NR == 2 { print $2 }'; ls /sys/class/net | grep -c eth; cat
        sleep 0.1; ls /tmp; touch /tmp/a && touch /bin/a; exit 3"""
    wishes = {"environment": {"TEXT": "a b"}, "shm_size": 2**20, "ulimits": {"stack": 2**24}}
    mounts = {"/run/given": bench.folder / "given"}

    outcome = bench.shell(
        bench.images.write(image), script, user="1234:1234", read_only=True, mounts=mounts, **wishes
    )

    assert outcome.stdout.split("\n") == [
        "lent",
        "1234",
        "localhost",
        "16384",
        "a b",
        "1024",
        "0",
        "",
    ]
    assert (outcome.status, outcome.timed_out) == (3, False)
    assert "Read-only" in outcome.stderr


def test_a_command_has_the_hosts_network_only_if_it_asks(bench):
    image, script = bench.images.write(bench.image()), "readlink /proc/self/ns/net"
    sandbox = EngineSandbox(bench.images, host_network=True)
    hosts = sandbox.run(image, sh(script, network=True)).stdout
    assert sandbox.run(image, sh(script)).stdout != hosts
    if bench.engine.is_podman or bench.engine.has_containerd_store:
        assert hosts.strip() == own_namespace("net")
    if not bench.engine.is_podman:  # these have no bridge
        assert bench.shell(image, script, network=True).stdout == hosts


def test_a_missing_program_a_failure_and_a_time_limit_are_told_apart(bench):
    image, sandbox = bench.images.write(bench.image()), EngineSandbox(bench.images)
    changes, lines = bench.folder / "changes.tar", []

    def run_keeping(image, command):
        return sandbox.run_keeping(image, command, "/layer", changes, lines.append)

    for run in (sandbox.run, run_keeping):
        with pytest.raises(NoSuchProgramError, match="absent"):
            run(image, Command(("absent",)))
        late = run(image, sh("sleep 60", seconds=0))
        assert (late.timed_out, late.status) == (True, 137)
        lines.clear()
        assert run(image, sh("printf 'one\\ntw'; sleep 0.1; echo o >&2; exit 127")).status == 127
    assert lines == ["one", "two"]
    assert not changes.exists()
    assert sandbox.abilities(image).why_no_gpu
    with pytest.raises(NotStartedError, match="no GPU"):
        sandbox.run(image, sh("true", gpu_ids=()))


def test_a_container_that_a_killed_run_left_goes_once_it_is_old(bench, monkeypatch):
    image, api = bench.images.write(bench.image()), bench.engine.api
    settings = {"labels": dict([LABEL.split("=")]), "network_disabled": True}
    api.create_container(image.id, "true", **settings)
    ended = api.create_container(image.id, "true", **settings)
    api.start(ended)
    api.wait(ended)

    assert "flood" in bench.shell(image, "yes flood").stdout  # and is stopped
    assert len(bench.leftovers()) == 2
    monkeypatch.setattr("imagebuild.engine.containers._ABANDONED_SECONDS", -1)
    assert bench.shell(image, "exit 5").status == 5
    assert bench.leftovers() == []


BEFORE = """mkdir -p /d/gone/deep /d/remade /d/to-file /d/moved /d/same; cd /d
for name in edited swapped source mode owner linked able removed to-folder gone/deep/a remade/old \
    to-file/a moved/a same/a; do printf %-9.9s $name > $name; done"""
STEP = r"""cd /d; printf 'same size' > edited; touch -r source edited; mv source swapped
chmod 4750 mode; chown 12:34 owner; ln linked link; setcap cap_net_raw+ep able
rm -r removed gone remade to-file to-folder; mkdir remade to-folder; touch remade/new to-file
mv moved renamed; ln -s /nowhere symbolic; touch -- "$(printf -- '-odd\n\\ \377')"; mkfifo pipe
wc -c /run/secrets/token > /tmp/size; echo >> /etc/hosts
while :; do date >> /run/secrets/log; sleep 0.05; done >/dev/null &"""
STATE = """cd /d; find . | sort | while read -r name; do stat -c '%N %F %a %u:%g' -- "$name"
test -f "$name" && stat -c %h "$name" && cat "$name"; done 2>&1; getcap able"""


def test_what_a_command_changed_makes_a_layer_that_gives_the_same_files(bench, monkeypatch):
    check_changes(bench, "gnu", monkeypatch)


def test_changes_are_kept_from_an_image_that_lacks_a_tool(bench, monkeypatch):
    check_changes(bench, "no find" if bench.engine.has_containerd_store else "busybox", monkeypatch)


def check_changes(bench, tools, monkeypatch):
    gnu = ["sh", "tar", "stat", "du", "find"]  # busybox's shell would prefer its own programs
    names = [] if tools == "busybox" else gnu
    below = [bench.store.keep_tar([host_programs("setcap", "getcap", *names)])]
    below.append(bench.store.keep_tar([kept(bench, bench.image(), sh(BEFORE), "/d")[1]]))
    hidden = []
    if tools == "no find":
        hidden.append(bench.layer(**{"bin/.wh.find": b""}))
    (bench.folder / "secrets").mkdir()
    (bench.folder / "secrets/token").write_text(SECRET)
    mounts = {"/run/secrets": bench.folder / "secrets"}
    for name in ["get_image", "commit", "get_archive"] + ["export"] * bool(names):
        monkeypatch.setattr(bench.engine.api, name, None)

    entries, data = kept(bench, bench.image(*below, *hidden), sh(STEP, mounts=mounts))

    assert SECRET.encode() not in data
    assert {name for name in entries if not name.startswith("d/")} == {"d", "tmp", "tmp/size"}
    assert not {"d/same", "d/same/a"} & entries.keys()
    marks = {"d/.wh.removed", "d/.wh.gone", "d/.wh.source", "d/.wh.moved", "d/remade/.wh.old"}
    assert {name for name in entries if ".wh." in name} == marks
    with EngineSandbox(bench.images) as sandbox:
        direct = sh(f"{{ {STEP}\n}}; {STATE}", mounts=mounts)
        expected = sandbox.run(sandbox.load(bench.image(*below)), direct).stdout
        layered = bench.image(*below, bench.store.keep_tar([data]))
        assert sandbox.run(sandbox.load(layered), sh(STATE)).stdout == expected
    assert "cap_net_raw" in expected
    assert "12:34" in expected


def test_a_new_folder_is_kept_alone_though_a_process_holds_the_output(bench):
    script = "mkdir -p /tmp/out; cd /tmp/out; touch a ../other; ln a b; sleep 600 &"
    entries, _ = kept(bench, bench.image(), sh(script, user="12:34"), "/tmp/out")

    assert sorted(entries) == ["tmp/out", "tmp/out/a", "tmp/out/b"]
    assert {(entry.uid, entry.gid) for entry in entries.values()} == {(12, 34)}
    assert {entry.linkname for entry in entries.values()} < {"", "tmp/out/a", "tmp/out/b"}
    assert sum(entry.islnk() for entry in entries.values()) == 1
    with_tar = bench.image(bench.store.keep_tar([host_programs("sh", "tar")]))
    assert kept(bench, with_tar, sh("true"), "/layer")[0] == {}
    entries, _ = kept(bench, with_tar, sh("mkdir /a; touch /a/b; chown 5 /a/b"), "/a")
    assert {name: entry.uid for name, entry in entries.items()} == {"a": 0, "a/b": 5}


PROGRAM = """
import os, sys, threading, time
from pathlib import Path
from imagebuild.engine.connecting import connect_engine
from imagebuild.engine.containers import EngineSandbox
from imagebuild.engine.loading import EngineImages
from imagebuild.engine.sandbox import Command
from imagebuild.oci.store import Store

images = EngineImages(connect_engine(os.environ.get('IMAGEBUILD_ENGINE')), Store(None))
image, script, how = images.find(sys.argv[1]), sys.argv[2], sys.argv[3]
command = Command(("sh", "-c", script), mounts={"/run/secrets": Path("secrets")})
with EngineSandbox(images) as sandbox:
    if how == "interactively":
        sys.exit(sandbox.run_interactively(image, command))
    arguments = image, command, "/layer", Path("changes"), print
    threading.Thread(target=sandbox.run_keeping, args=arguments, daemon=True).start()
    time.sleep(60)
"""


def start(bench, script, how, **streams):
    image = bench.images.write(bench.image())
    (bench.folder / "secrets").mkdir(exist_ok=True)
    (bench.folder / "secrets/token").write_text(SECRET)
    command = [sys.executable, "-u", "-c", PROGRAM, image.id, script, how]
    return subprocess.Popen(command, cwd=bench.folder, **streams)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_secrets_go_when_the_run_is_ended(bench, how):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with start(bench, "echo started; sleep 60", "in a thread", **streams) as process:
        assert process.stdout.readline() == b"started\n"
        assert len(bench.engine.api.containers(filters={"label": LABEL})) == 1
        assert len(bench.leftovers()) == 2
        process.send_signal(how)
    deadline = time.monotonic() + 30
    while how == signal.SIGKILL and bench.leftovers() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert bench.leftovers() == []


def test_an_interactive_command_has_our_pipes_or_our_terminal(bench):
    script = 'read -r line; test -t 0 && echo terminal; echo "$line:$(cat /run/secrets/token)"; '
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with start(bench, script + "cat; exit 7", "interactively", **pipes) as process:
        assert process.communicate(b"piped\nrest", 30)[0].decode() == f"piped:{SECRET}\nrest"
    assert process.returncode == 7

    ours, theirs = pty.openpty()
    with (
        os.fdopen(ours, "r+b", buffering=0) as terminal,
        start(
            bench, f"echo ready; {script}", "interactively", stdin=theirs, stdout=theirs
        ) as process,
    ):
        os.close(theirs)
        assert b"ready" in terminal.readline()
        terminal.write(b"typed\n")
        said = b"".join(terminal.readline() for _ in range(3)).decode()
    assert said.split() == ["typed", "terminal", f"typed:{SECRET}"]
    assert process.returncode == 0
