"""Commands over images with the real bubblewrap. As root, they run again as an ordinary user."""

import os
import pty
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
import tarfile
import time
import uuid
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path

import pytest

from imagebuild.engine.bubblewrap import host_gpus, namespaces
from imagebuild.engine.bubblewrap import sandbox as bubblewrap
from imagebuild.engine.bubblewrap.namespaces import SandboxError, is_real_root
from imagebuild.engine.bubblewrap.overlay import PAX_CAPABILITY
from imagebuild.engine.bubblewrap.sandbox import Bubblewrap, find_bubblewrap
from imagebuild.engine.bubblewrap.trees import trees_folder
from imagebuild.engine.sandbox import Command, NoSuchProgramError, NotStartedError
from imagebuild.model.sizes import MIB
from imagebuild.util.tasks import TaskGroup
from tests.support.fake_driver import write_driver
from tests.support.sandboxes import (
    busybox,
    busybox_tar,
    conda_bubblewrap,
    described,
    entry,
    folder,
    image_of,
    symlink,
    tar_of,
)
from tests.support.users import CHECKOUT, ordinary_user

as_root = pytest.mark.skipif(not is_real_root(), reason="needs root")
as_user = pytest.mark.skipif(is_real_root(), reason="root runs this as an ordinary user")
# Runs a script in BusyBox, in a process of its own.
RUNNER = """
import sys
from imagebuild.engine.bubblewrap.sandbox import Bubblewrap
from imagebuild.engine.sandbox import Command
from imagebuild.oci.store import Store
from tests.support.sandboxes import *

store = Store(None)
with Bubblewrap(conda_bubblewrap(), store) as sandbox:
    image = sandbox.load(image_of(store, busybox_tar()))
    command = Command(tuple(sys.argv[2:]))
    if sys.argv[1] == "keep":
        sandbox.run_keeping(image, command, "/", Path(os.devnull), print)
    status = sandbox.run_interactively(image, command)
    print("ended", status, os.tcgetpgrp(0) == os.getpgrp())
"""


@pytest.fixture
def sandbox(store):
    with Bubblewrap(find_bubblewrap(conda_bubblewrap), store) as sandbox:
        yield sandbox


@pytest.fixture
def load(store, sandbox):
    return lambda *tars, **more: sandbox.load(image_of(store, busybox_tar(), *tars, **more))


@pytest.fixture
def keep(sandbox, tmp_path):
    def keep(image, script, under="/", **more):
        lines, changes = [], tmp_path / "changes.tar"
        command = Command(("sh", "-ec", script), **more)
        assert sandbox.run_keeping(image, command, under, changes, lines.append).status == 0, lines
        return changes

    return keep


def said(sandbox, image, script, **more):
    outcome = sandbox.run(image, Command(("sh", "-ec", script), **more))
    assert outcome.status == 0, outcome.stderr
    return outcome.stdout.splitlines()


def compiled(tmp_path, source):
    program = tmp_path / "program"
    subprocess.run(["gcc", "-static", "-xc", "-o", program, "-"], input=source.encode(), check=True)
    return entry("bin/program", program.read_bytes(), mode=0o755)


def sleepers(mark):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if file.read_bytes() == f"sleep\0{mark}\0".encode():
                found.append(file)
    return found


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def mark():
    """A time to sleep for, by which the process can be found."""
    return f"60.{uuid.uuid4().int % 10**9}"


@as_root
def test_an_ordinary_user_passes_these_tests_too():
    tools = {"TEST_BUSYBOX": busybox(), "TEST_BWRAP": conda_bubblewrap()}
    here = Path(__file__).parent
    with ordinary_user() as user:
        done = user.run(
            *(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"),
            *(f"--confcutdir={here}", __file__, here / "test_trees.py", "-k", "not no_layer"),
            showing=[tools["TEST_BUSYBOX"], tools["TEST_BWRAP"].parents[1]],
            env={**tools, "PYTEST_ADDOPTS": ""},
        )
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_command_has_the_images_settings_and_nothing_of_the_hosts(sandbox, load, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/the/hosts")
    image = load(Env=["PATH=/bin", "ONE=image", "TWO=image"], WorkingDir="/not/there")
    variables = sandbox.run(image, Command(("env",), {"TWO": "a b\n$c"})).stdout
    assert sorted(variables.splitlines()) == [
        *("$c", "HOME=/root", "HOSTNAME=localhost", "ONE=image", "PATH=/bin"),
        *("PWD=/not/there", "TWO=a b"),
    ]
    script = "pwd; umask; hostname -i; id -u; echo /proc/[0-9]*; cat; echo /proc/self/fd/*"
    before = os.umask(0o077)
    try:
        assert said(sandbox, image, script) == [
            *("/not/there", "0022", "127.0.0.1", "0", "/proc/1 /proc/2"),
            " ".join(f"/proc/self/fd/{number}" for number in range(4)),  # one is the listing's
        ]
    finally:
        os.umask(before)
    for kind in ("ipc", "uts", "pid", "net", "mnt"):
        ours = str(Path("/proc/self/ns", kind).readlink())
        assert said(sandbox, image, f"readlink /proc/self/ns/{kind}") != [ours]


def test_root_has_only_dockers_powers(sandbox, load):
    script = """
        grep CapEff /proc/self/status
        for path in /proc/sys/kernel/hostname /proc/sys/kernel/core_pattern /sys; do
            grep -q "^[^ ]* $(echo $path | cut -d/ -f1-3) [^ ]* ro," /proc/mounts && echo read-only
        done
        mount -t tmpfs none /tmp || mknod /tmp/zero c 1 5 || echo refused
    """
    assert said(sandbox, load(), script) == [
        *("CapEff:\t00000000a00425fb", "read-only", "read-only", "read-only", "refused")
    ]


def test_a_command_cannot_reach_keyrings_or_type_into_a_terminal(sandbox, load, tmp_path):
    source = """
        #include <errno.h>
        #include <stdio.h>
        #include <sys/ioctl.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int main(void) {
            syscall(SYS_keyctl, -1); printf("%d\\n", errno == EPERM);
            ioctl(-1, TIOCSTI, ""); printf("%d\\n", errno == EPERM);
            ioctl(-1, TIOCGWINSZ, 0); printf("%d\\n", errno == EPERM);
        }
    """
    assert said(sandbox, load(tar_of(compiled(tmp_path, source))), "program") == ["1", "1", "0"]


def test_limits_and_shared_memory_are_as_asked(sandbox, load):
    image = load()
    highest = sandbox.abilities(image).memlock
    assert highest in (-1, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1])
    script = "ulimit -s; ulimit -l; df -k /dev/shm | awk 'END {print $2}'"
    wishes = {"shm_size": 300 * MIB, "ulimits": {"stack": 64 * MIB, "memlock": -1}}
    memlock = "unlimited" if highest == -1 else str(highest // 1024)
    assert said(sandbox, image, script, **wishes) == ["65536", memlock, "307200"]


def test_the_hosts_network_is_there_only_if_asked_for(sandbox, load):
    image = load(tar_of(symlink("etc/resolv.conf", "/run/resolver/stub.conf")))
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"nc localhost {server.getsockname()[1]} -e true 2>&1 && echo connected || true"
        assert "refused" in said(sandbox, image, connect)[0]  # so its own loopback is up
        assert said(sandbox, image, connect, network=True) == ["connected"]
    resolver = Path("/etc/resolv.conf").read_text().splitlines()
    assert said(sandbox, image, "cat /etc/resolv.conf", network=True) == resolver


def test_a_run_changes_nothing(sandbox, store, load, tmp_path):
    (tmp_path / "given").mkdir()
    (tmp_path / "given/file").write_text("the host's")
    image, mounts = load(), {"/run/given": tmp_path / "given"}
    script = "echo > /run/given/file || cat /run/given/file; rm /etc/group; mkdir -m 0 -p /a/b"
    assert said(sandbox, image, script, mounts=mounts) == ["the host's"]
    assert said(sandbox, image, "ls /etc/group /a || true") == ["/etc/group"]
    assert len(list(trees_folder(store).iterdir())) == 1


def test_a_read_only_root_has_an_empty_tmp(sandbox, load):
    script = "touch /tmp/new /dev/shm/new; ls /tmp; touch /new || echo refused"
    image = load(tar_of(entry("tmp/old")))
    assert said(sandbox, image, script, read_only=True) == ["new", "refused"]


@as_root
@pytest.mark.parametrize(
    ("user", "expected"),
    [
        (None, ["1000", "1001 44", "/home/app", "refused"]),
        ("12345:12345", ["12345", "12345", "/", "refused"]),
        ("12345", ["12345", "0", "/", "refused"]),
        ("app:video", ["1000", "44", "/home/app", "refused"]),
        ("0:video", ["0", "44", "/root", "root's"]),
    ],
)
def test_another_user_is_real(sandbox, load, user, expected):
    image = load(tar_of(entry("private", "root's", mode=0o600)), User="app", WorkingDir="/etc")
    script = """
        id -u; id -G; echo $HOME; cat /private || echo refused
        touch /tmp/mine; [ $PWD = /etc ]; [ ! -e /proc/1/root/usr ]; [ ! -e /proc/$$/fd/3 ]
    """
    assert said(sandbox, image, script, user=user, read_only=True) == expected
    assert not sandbox.abilities(image).why_one_user


@as_user
def test_one_user_is_never_passed_off_as_another(sandbox, load, keep):
    image = load(User="app")
    why = sandbox.abilities(image).why_one_user
    assert "only root" in why
    with pytest.raises(NotStartedError, match=why):
        sandbox.run(image, Command(("true",), user="12345"))
    with pytest.raises(NotStartedError, match=why):
        keep(image, "true")
    assert said(sandbox, image, "id -u; echo $HOME") == ["1000", "/home/app"]


@pytest.mark.parametrize("user", ["root", "app"])
def test_a_command_that_fails_differs_from_one_that_does_not_start(sandbox, load, user):
    image = load(User=user)
    lie = "echo out; echo 'bwrap: execvp sh: No such file or directory' >&2; exit 1"
    outcome = sandbox.run(image, Command(("sh", "-c", lie)))
    assert (outcome.status, outcome.stdout, outcome.stderr[:6]) == (1, "out\n", "bwrap:")
    assert sandbox.run(image, Command(("sh", "-c", "kill -SEGV $$"))).status == 139
    with pytest.raises(NoSuchProgramError, match="`python3`"):
        sandbox.run(image, Command(("python3",)))
    with pytest.raises(NotStartedError, match="Permission denied"):
        sandbox.run(image, Command(("/etc/passwd",)))


@pytest.mark.parametrize(
    ("entries", "settings", "reason"),
    [
        ((), {"User": "stranger"}, "no user `stranger`"),
        ((), {"Env": ["A=\0--bind\0/\0/host"]}, "zero byte"),
        ((symlink("etc/passwd", "passwd"),), {}, "/etc/passwd cannot be reached"),
        ((symlink("proc", "/tmp"),), {}, "/proc is a link"),
    ],
)
def test_a_bad_image_is_refused(sandbox, load, entries, settings, reason):
    with pytest.raises(NotStartedError, match=reason):
        sandbox.run(load(tar_of(*entries), **settings), Command(("true",)))


def test_an_image_of_another_processor_needs_an_emulator(sandbox, load, tmp_path, monkeypatch):
    monkeypatch.setattr(bubblewrap, "BINARY_FORMATS", tmp_path)
    image = load(architecture="riscv64")
    for flags in ("PO", "POF"):
        with pytest.raises(NotStartedError, match=r"for riscv64.*qemu-user"):
            sandbox.run(image, Command(("true",)))
        (tmp_path / "qemu-riscv64").write_text(f"enabled\ninterpreter /qemu\nflags: {flags}\n")
    assert said(sandbox, image, "echo started") == ["started"]


def test_input_can_stay_open_and_time_runs_out(sandbox, load, mark):
    script = f"echo before; setsid sleep {mark} & cat"
    outcome = sandbox.run(load(), Command(("sh", "-c", script), holds_input=True, seconds=0.7))
    assert outcome.timed_out
    assert outcome.stdout == "before\n"
    wait_for(lambda: not sleepers(mark))


def test_a_cancelled_command_dies(sandbox, store, load, mark):
    with TaskGroup(1, grace=30) as group:
        running = group.start(sandbox.run, load(), Command(("sleep", mark)))
        wait_for(lambda: sleepers(mark))
    assert isinstance(running.exception(0), CancelledError)
    wait_for(lambda: not sleepers(mark))
    assert len(list(trees_folder(store).iterdir())) == 1


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_command_dies_with_us(store, mark, how):
    command = [sys.executable, "-c", RUNNER, "keep", "sleep", mark]
    with subprocess.Popen(command, env=runner_environment(), stderr=subprocess.DEVNULL) as child:
        wait_for(lambda: sleepers(mark))
        child.send_signal(how)
    wait_for(lambda: not sleepers(mark))


def runner_environment():
    tools = {"TEST_BUSYBOX": busybox(), "TEST_BWRAP": conda_bubblewrap()}
    return {**os.environ, **tools, "PYTHONPATH": CHECKOUT}


def test_a_shell_has_the_terminal_and_gives_it_back(store, mark):
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", sys.executable, "-c", RUNNER, "shell", "sh"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    shown = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 4096))
        return text in shown

    with subprocess.Popen(command, env=runner_environment(), **streams) as child:
        try:
            wait_for(lambda: shows(b"# "))
            os.write(ours, f"env sleep {mark}\n".encode())
            wait_for(lambda: sleepers(mark))
            shown.clear()
            os.write(ours, b"\x03")  # Ctrl-C ends only the shell's job
            wait_for(lambda: shows(b"# "))
            os.write(ours, b"exit 7\n")
            wait_for(lambda: shows(b"ended 7 True"))
        finally:
            child.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.parametrize("find", [lambda: find_bubblewrap(conda_bubblewrap), conda_bubblewrap])
def test_125_layers_mount(store, find):
    layers = [tar_of(entry(f"layers/{number}"), entry("top", str(number))) for number in range(124)]
    with Bubblewrap(find(), store) as sandbox:
        image = sandbox.load(image_of(store, busybox_tar(), *layers))
        assert said(sandbox, image, "ls /layers | wc -l; cat /top") == ["124", "123"]


def test_a_layer_hides_what_it_whites_out(sandbox, load):
    again = tar_of(entry("t/again", "first"))
    image = load(
        again,
        tar_of(*map(entry, ["t/gone", "t/opaque/old", "t/remade/old", "t/folder/old", "t/again"])),
        tar_of(
            *map(entry, ["t/.wh.gone", "t/opaque/new", "t/opaque/.wh..wh..opq", "t/.wh.folder"]),
            *map(entry, ["t/.wh.remade", "t/remade/new"]),
        ),
        again,
    )
    assert said(sandbox, image, "find /t -type f | sort; cat /t/again") == [
        *("/t/again", "/t/opaque/new", "/t/remade/new", "first")
    ]


def test_what_is_kept_marks_each_removal_and_no_mount(sandbox, load, keep, tmp_path):
    lower = tar_of(
        *map(entry, ["t/gone", "t/remade/old", "t/remade/deep/old", "t/remade/same", "t/tree/a"]),
        symlink("etc/resolv.conf", "/run/resolver/stub.conf"),
    )
    script = """
        cd /t; rm -r gone remade tree; mkdir -p remade/deep; echo new > remade/same
        echo x > one; ln one two; chmod 0 one; ln -s ./one// link; mkfifo pipe
        mkdir shut; touch shut/in; chmod 0 shut; echo >> /etc/hosts
    """
    image = load(lower)
    changes = keep(image, script, network=True, mounts={"/made/for/it": tmp_path})
    kept = described(changes)
    assert set(kept) - {"etc"} == {
        *("t", "t/.wh.gone", "t/.wh.tree", "t/one", "t/two", "t/link", "t/pipe"),
        *("t/remade", "t/remade/.wh.old", "t/remade/same", "t/remade/deep"),
        *("t/remade/deep/.wh.old", "t/shut", "t/shut/in"),
    }
    assert kept["t/two"][:5] == (tarfile.LNKTYPE, 0, 0, 0, "t/one")
    assert (kept["t/shut"][1], kept["t/link"][4]) == (0, "./one//")
    assert b"overlay" not in changes.read_bytes()
    look = "cd /t; find . | sort; cat one remade/same"
    assert said(sandbox, load(lower, changes.read_bytes()), look) == said(
        sandbox, image, script + look
    )


def test_only_the_folder_is_kept_and_only_on_success(sandbox, load, keep, tmp_path):
    image, lines = load(), []
    failing = Command(("sh", "-c", "echo one; printf 'two \\377' >&2; exit 3"))
    assert sandbox.run_keeping(image, failing, "/", tmp_path / "no.tar", lines.append).status == 3
    assert lines == ["one", "two \N{REPLACEMENT CHARACTER}"]
    assert not (tmp_path / "no.tar").exists()
    changes = keep(image, "mkdir -p /a/out /a/outer; touch /a/out/in /b", under="/a/out")
    assert set(described(changes)) == {"a", "a/out", "a/out/in"}


def test_what_is_kept_has_the_owners_that_were_asked_for(load, keep):
    lower = tar_of(
        entry("t/appended", owner=(1, 2)),
        entry("t/edited", "a", owner=(3, 4), mode=0o640),
        entry("t/regrouped", owner=(5, 6), mode=0o444),
        entry("t/taken", owner=(7, 8)),
        entry("t/setuid", mode=0o4755),
        folder("t/shared", 0o2775, owner=(0, 50)),
        entry("t/shared/old"),
    )
    script = """
        cd /t; echo >> appended; echo >> shared/old; touch shared/new
        sed -i s/a/b/ edited  # which makes a new file, with the owner that it sees
        chgrp 60 regrouped; chown 0:0 taken; chown 9 setuid
        touch moving target; chown app:video moving; mv moving moved; cp -p moved copied
        ln -s /t/target absolute; (cd shared; chown 10:11 ../absolute)
        ln -s nowhere new-link; chown -h 12:13 new-link; mv new-link link
        mkdir -p jail/bin; cp /bin/busybox jail/bin; chroot jail /bin/busybox chown 14 /../bin
        [ "$(stat -c %u:%g link moved | xargs)" = '12:13 1000:44' ]
        touch by-descriptor; chown 15 /proc/self/fd/5/by-descriptor 5< .
        ! chown 1 missing
    """
    kept = described(keep(load(lower), script))
    assert {name[2:]: each[2:4] for name, each in kept.items() if each[2:4] != (0, 0)} == {
        "appended": (1, 2),
        "edited": (3, 4),
        "regrouped": (5, 60),
        "setuid": (9, 0),
        "shared": (0, 50),
        "shared/new": (0, 50),
        "moved": (1000, 44),
        "copied": (1000, 44),
        "target": (10, 11),
        "link": (12, 13),
        "jail/bin": (14, 0),
        "by-descriptor": (15, 0),
    }
    assert (kept["t/setuid"][1], kept["t/regrouped"][1]) == (0o755, 0o444)
    assert "t/taken" in kept


def test_a_child_that_ends_does_not_make_a_stat_fail(load, keep, tmp_path):
    source = """
        #include <signal.h>
        #include <sys/stat.h>
        #include <unistd.h>
        static volatile int heard;
        static void hear(int number) { heard++; }
        int main(void) {
            struct stat status;
            sigaction(SIGCHLD, &(struct sigaction){.sa_handler = hear}, 0); /* as dash does */
            for (int child = 0; child < 200; child++) {
                if (!fork()) _exit(0);
                while (heard <= child) if (stat("/etc/passwd", &status)) return 1;
            }
        }
    """
    keep(load(tar_of(compiled(tmp_path, source))), "program")


def test_what_is_kept_has_its_capabilities(load, keep, tmp_path):
    net_raw = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
    source = """
        #include <sys/xattr.h>
        unsigned value[5] = {0x02000001, 1 << 13};
        int main(void) {
            if (listxattr("/owned", 0, 0)) return 1; /* a copy would take its owner along */
            return setxattr("/new", "security.capability", value, 20, 0);
        }
    """
    pax = {PAX_CAPABILITY: net_raw.decode()}
    lower = tar_of(compiled(tmp_path, source), entry("old", pax=pax), entry("owned", owner=(1, 1)))
    kept = described(keep(load(lower), "touch /new; program; mv /old /moved"))
    assert kept["new"][5] == kept["moved"][5] == pax


def test_gpus_come_with_the_hosts_driver(sandbox, load, tmp_path, monkeypatch):
    devices, driver = tmp_path / "dev", tmp_path / "driver"
    monkeypatch.setattr(host_gpus, "DEVICES", devices)
    monkeypatch.setattr(host_gpus, "_SYSTEM_PATH", "")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}/stubs:{driver}")
    monkeypatch.setenv("PATH", f"{driver}:{os.environ['PATH']}")
    # The host's own loader and C library, and a program that looks for the driver by name.
    write_driver(tmp_path / "stubs", status=34)
    source = b"int cuInit(unsigned); int main(void) { return cuInit(0); }"
    build = ["gcc", "-o", tmp_path / "cuda", "-xc", "-", "-xnone", tmp_path / "stubs/libcuda.so.1"]
    subprocess.run(build, input=source, check=True)
    needed = subprocess.check_output(["ldd", "/bin/true"], text=True).split()
    files = [Path(word) for word in needed if word.startswith("/")] + [tmp_path / "cuda"]
    image = load(tar_of(*(entry(str(file), file.read_bytes(), mode=0o755) for file in files)))

    assert "no NVIDIA device" in sandbox.abilities(image).why_no_gpu
    with pytest.raises(NotStartedError, match="no NVIDIA device"):
        sandbox.run(image, Command(("true",), gpu_ids=()))
    devices.mkdir()
    for name in ("nvidiactl", "nvidia0", "nvidia-uvm"):
        (devices / name).symlink_to("/dev/zero")
    assert "no libcuda.so.1" in sandbox.abilities(image).why_no_gpu
    write_driver(driver).rename(driver / "libcuda.so.570.1")
    (driver / "libcuda.so.1").symlink_to("libcuda.so.570.1")
    (driver / "libcudart.so.12").touch()
    (driver / "nvidia-smi").write_text("#!/bin/sh\necho listed")
    (driver / "nvidia-smi").chmod(0o755)
    assert not sandbox.abilities(image).why_no_gpu

    script = f"""
        {tmp_path}/cuda; nvidia-smi; echo $CUDA_VISIBLE_DEVICES; ls /usr/local/nvidia/lib64
        head -c 3 /dev/nvidia0 | wc -c
    """
    expected = ["listed", "1,0", "libcuda.so.1", "libcuda.so.570.1", "3"]
    user = "12345" if is_real_root() else None
    assert said(sandbox, image, script, gpu_ids=("1", "0"), user=user) == expected
    assert said(sandbox, image, "ls /dev/nvidia* /usr/local || true") == []


def test_bubblewrap_is_fetched_only_if_the_hosts_cannot_serve(store, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'usage: bwrap --bind'")
    (tmp_path / "bwrap").chmod(0o755)
    assert find_bubblewrap(conda_bubblewrap) == conda_bubblewrap()
    (tmp_path / "bwrap").unlink()
    (tmp_path / "bwrap").symlink_to(conda_bubblewrap())
    assert find_bubblewrap(pytest.fail) == tmp_path / "bwrap"


FIND = """
from imagebuild.engine.bubblewrap.sandbox import *
from tests.support.sandboxes import conda_bubblewrap
try:
    find_bubblewrap(conda_bubblewrap)
except SandboxError as error:
    print(error.message, error.remedy)
"""


@as_user
@pytest.mark.parametrize(
    ("setting_up", "expected"),
    [
        ("echo 0 > /proc/sys/user/max_user_namespaces", "user.max_user_namespaces is 0"),
        ("mount -t ramfs none $XDG_CACHE_HOME", "Set XDG_CACHE_HOME"),
    ],
)
def test_a_host_that_forbids_it_is_told_what_to_allow(store, setting_up, expected):
    """Each restriction holds only in a namespace of this test's own."""
    trees_folder(store)
    script = f'{setting_up} && exec "$@"'
    command = ["unshare", "-Urm", "sh", "-c", script, "-", sys.executable, "-c", FIND]
    assert expected in subprocess.check_output(command, env=runner_environment(), text=True)


@pytest.mark.parametrize(
    ("status", "expected"), [("2", "seccomp=unconfined"), ("0", "AppArmor profile of /bwrap")]
)
def test_a_container_and_apparmor_are_named(tmp_path, monkeypatch, status, expected):
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel/apparmor_restrict_unprivileged_userns").write_text("1\n")
    monkeypatch.setattr(namespaces, "SETTINGS", tmp_path)
    monkeypatch.setattr(namespaces, "CONTAINER_MARKS", ())
    monkeypatch.setattr(namespaces, "_own_status", lambda name: status)
    error = namespaces.refusal("setting up uid map: Permission denied", Path("/bwrap"), tmp_path)
    assert isinstance(error, SandboxError)
    assert "Permission denied" in error.message
    assert expected in error.remedy
