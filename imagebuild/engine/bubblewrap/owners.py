"""Gives files owners in a user namespace that has only one user.

There the kernel refuses `chown` to anyone else. As a program, this runs a command under a seccomp
filter that hands it each `chown` and `stat`. It records the owner in the file's attribute, and
shows it again, since tools such as useradd give a new file the owner that they saw on the old one.
It grants nothing: it acts with the rights of the user who started it.

    python -I -S owners.py LINK_OWNERS_FILE COMMAND...

Links and pipes can have no attribute, so their owners go to that file when the command has ended.
This file imports only the standard library.
"""

# pathlib is too slow for a loop that answers every `stat`.
# ruff: noqa: PTH115, PTH123
import ctypes
import errno
import fcntl
import json
import os
import re
import resource
import select
import signal
import socket
import stat
import struct
import subprocess
import sys
from contextlib import suppress
from typing import Final, NamedTuple

Owner = tuple[int, int]

_ATTRIBUTE: Final = "user.imagebuild.owner"
_UNCHANGED: Final = 0xFFFFFFFF
_AT_FDCWD: Final = -100
_AT_SYMLINK_NOFOLLOW: Final = 0x100
_AT_EMPTY_PATH: Final = 0x1000
_PATH_MAX: Final = 4096
_SA_RESTART: Final = 0x10000000
_SA_FLAGS_OFFSET: Final = 8
_OPENAT2: Final = 437
_RESOLVE_NO_MAGICLINKS: Final = 0x02
_RESOLVE_BENEATH: Final = 0x08
_RESOLVE_IN_ROOT: Final = 0x10
_OWN_DESCRIPTOR: Final = re.compile(rb"/(?:proc/self|dev)/fd/(\d+)(?:/+(.*))?", re.DOTALL)

# From linux/seccomp.h.
_SET_MODE_FILTER: Final = 1
_NEW_LISTENER: Final = 1 << 3
_WAIT_KILLABLE: Final = 1 << 5  # Linux 5.19: a signal does not interrupt a call that we have taken
_ALLOW: Final = 0x7FFF0000
_NOTIFY: Final = 0x7FC00000
_RECEIVE: Final = 0xC0502100
_SEND: Final = 0xC0182101
_IS_VALID: Final = 0x40082102
_SET_FLAGS: Final = 0x40082104
_SAME_CORE: Final = 1  # Linux 6.6: the caller and we take turns without the scheduler
_CONTINUE: Final = 1
_REQUEST: Final = struct.Struct("QIIiIQ6Q")
_RESPONSE: Final = struct.Struct("QqiI")


class _Call(NamedTuple):
    """Which of a system call's arguments is which. Without a path, `folder` is the file itself."""

    action: str
    folder: int | None
    path: int | None
    flags: int | None
    value: int  # the uid, which the gid follows, or the buffer
    follows: bool = True


class _Machine(NamedTuple):
    audit_code: int
    seccomp: int
    sigaction: int
    fstat: int
    statx: int
    stat_size: int
    owner_offset: int  # in `struct stat`
    calls: dict[int, _Call]


_FCHOWN: Final = _Call("chown", 0, None, None, 1)
_FCHOWNAT: Final = _Call("chown", 0, 1, 4, 2)
_FSTAT: Final = _Call("stat", 0, None, None, 1)
_FSTATAT: Final = _Call("stat", 0, 1, 3, 2)
_STATX: Final = _Call("statx", 0, 1, 2, 4)
_LIST: Final = _Call("listxattr", None, 0, None, 1)
_LLIST: Final = _Call("listxattr", None, 0, None, 1, follows=False)
_FLIST: Final = _Call("listxattr", 0, None, None, 1)
_STATX_SIZE: Final = 256
_STATX_OWNER_OFFSET: Final = 20
_X86_CALLS: Final = {
    4: _Call("stat", None, 0, None, 1),
    5: _FSTAT,
    6: _Call("stat", None, 0, None, 1, follows=False),
    92: _Call("chown", None, 0, None, 1),
    93: _FCHOWN,
    94: _Call("chown", None, 0, None, 1, follows=False),
    194: _LIST,
    195: _LLIST,
    196: _FLIST,
    260: _FCHOWNAT,
    262: _FSTATAT,
    332: _STATX,
}
_ARM_CALLS: Final = {
    11: _LIST,
    12: _LLIST,
    13: _FLIST,
    54: _FCHOWNAT,
    55: _FCHOWN,
    79: _FSTATAT,
    80: _FSTAT,
    291: _STATX,
}
_MACHINES: Final = {
    "x86_64": _Machine(0xC000003E, 317, 13, 5, 332, 144, 28, _X86_CALLS),
    "aarch64": _Machine(0xC00000B7, 277, 134, 80, 291, 128, 24, _ARM_CALLS),
}
_libc: Final = ctypes.CDLL(None, use_errno=True)


def record_owner(file: int | str, owner: Owner) -> None:
    """Record the owner of a plain file or a folder."""
    os.setxattr(file, _ATTRIBUTE, b"%d:%d" % owner)


def recorded_owner(file: str, *, follow: bool) -> Owner | None:
    """Return the owner that is recorded on a file, if one is."""
    try:
        uid, gid = os.getxattr(file, _ATTRIBUTE, follow_symlinks=follow).split(b":")
        return int(uid) & _UNCHANGED, int(gid) & _UNCHANGED
    except (OSError, ValueError):
        return None


def _system_call(number: int, *arguments: object) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = _libc.syscall(ctypes.c_long(number), *words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _install_filter(machine: _Machine) -> int:
    """Make this process and its children wait for an answer to the calls. Return the listener."""
    load, jump_if_equal, finish = 0x20, 0x15, 0x06
    number, architecture, first_argument = 0, 4, 16
    allow, notify = (finish, 0, 0, _ALLOW), (finish, 0, 0, _NOTIFY)
    steps = [(load, 0, 0, architecture), (jump_if_equal, 1, 0, machine.audit_code), allow]
    steps.append((load, 0, 0, number))
    for call in machine.calls:
        steps += [(jump_if_equal, 0, 1, call), notify]
    steps += [(jump_if_equal, 1, 0, machine.sigaction), allow]
    steps += [(load, 0, 0, first_argument), (jump_if_equal, 0, 1, signal.SIGCHLD), notify, allow]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    try:
        flags = _NEW_LISTENER | _WAIT_KILLABLE
        return _system_call(machine.seccomp, _SET_MODE_FILTER, flags, program)
    except OSError:
        return _system_call(machine.seccomp, _SET_MODE_FILTER, _NEW_LISTENER, program)


def _open_inside(folder: str, path: bytes, flags: int, resolve: int) -> int:
    descriptor = os.open(folder, os.O_PATH)
    try:
        how = struct.pack("QQQ", flags, 0, resolve | _RESOLVE_NO_MAGICLINKS)
        while True:
            with suppress(BlockingIOError):  # some rename came between the steps of `..`
                return _system_call(_OPENAT2, descriptor, path, how, len(how))
    finally:
        os.close(descriptor)


def _open_named_file(process: str, call: _Call, arguments: list[int]) -> int:
    """Open the file that a process means, as it would find it. Raises OSError."""
    number = _AT_FDCWD if call.folder is None else ctypes.c_int(arguments[call.folder]).value
    folder = f"{process}/cwd" if number == _AT_FDCWD else f"{process}/fd/{number}"
    options = 0 if call.flags is None else arguments[call.flags]
    path = b""
    if call.path is not None and arguments[call.path]:
        with open(f"{process}/mem", "rb", buffering=0) as memory:
            path = os.pread(memory.fileno(), _PATH_MAX, arguments[call.path]).partition(b"\0")[0]
    if not path and (call.path is None or options & _AT_EMPTY_PATH):
        return os.open(folder, os.O_PATH)
    flags = os.O_PATH
    if options & _AT_SYMLINK_NOFOLLOW or not call.follows:
        flags |= os.O_NOFOLLOW
    if own := _OWN_DESCRIPTOR.fullmatch(path):  # in its /proc, `self` means nothing to us
        folder, path = f"{process}/fd/{int(own[1])}", own[2]
        if not path:
            return os.open(folder, flags)
    if not path.startswith(b"/"):
        try:
            return _open_inside(folder, path, flags, _RESOLVE_BENEATH)
        except OSError as error:
            if error.errno != errno.EXDEV:  # it leaves the folder, so start from the root
                raise
        root = os.readlink(f"{process}/root").rstrip("/")
        path = os.fsencode(os.readlink(folder).removeprefix(root)) + b"/" + path
    return _open_inside(f"{process}/root", path, flags, _RESOLVE_IN_ROOT)


def _other_attributes(file: int, room: int) -> tuple[bytes, int]:
    """Answer `listxattr` without our attribute, which a copy or an archive must not take along."""
    names = b""
    for name in os.listxattr(f"/proc/self/fd/{file}"):
        if name != _ATTRIBUTE:
            names += os.fsencode(name) + b"\0"
    if 0 < room < len(names):
        raise OSError(errno.ERANGE, os.strerror(errno.ERANGE))
    return names[:room], len(names)


class _Supervisor:
    """Answers the calls that the filter hands over."""

    def __init__(self, machine: _Machine, listener: int) -> None:
        self._machine = machine
        self._listener = listener
        # By device and inode. Each stays open, so that no other file gets its inode.
        self._links: dict[tuple[int, int], tuple[int, Owner]] = {}

    def serve(self, child: int) -> None:
        """Answer until that process ends."""
        with suppress(OSError):
            fcntl.ioctl(self._listener, _SET_FLAGS, _SAME_CORE)
        ended = os.pidfd_open(child)
        events = select.poll()
        events.register(self._listener, select.POLLIN)
        events.register(ended, select.POLLIN)
        while events.poll() == [(self._listener, select.POLLIN)]:
            with suppress(FileNotFoundError):  # the caller was interrupted or killed
                self._answer()

    def link_owners(self) -> dict[str, Owner]:
        """Return the owners of links and pipes, by their paths in the file system that has them."""
        owners = {}
        for descriptor, owner in self._links.values():
            owners[os.readlink(f"/proc/self/fd/{descriptor}")] = owner
        return owners

    def _answer(self) -> None:
        request = bytearray(_REQUEST.size)
        fcntl.ioctl(self._listener, _RECEIVE, request)
        cookie, pid, _, number, _, _, *arguments = _REQUEST.unpack(request)
        process, result = f"/proc/{pid}", None
        try:
            if number == self._machine.sigaction:
                self._restart_after_signal(cookie, process, action=arguments[1])
            else:
                result = self._carry_out(cookie, process, self._machine.calls[number], arguments)
            response = _RESPONSE.pack(cookie, result or 0, 0, _CONTINUE if result is None else 0)
        except OSError as error:
            response = _RESPONSE.pack(cookie, 0, -(error.errno or errno.EIO), 0)
        fcntl.ioctl(self._listener, _SEND, response)

    def _carry_out(
        self, cookie: int, process: str, call: _Call, arguments: list[int]
    ) -> int | None:
        """Do what a call asks, and return its result. None leaves it to the kernel."""
        try:
            file = _open_named_file(process, call, arguments)
        except (OSError, OverflowError):
            return None  # the kernel will give the reason
        try:
            owner = self._owner_of(file)
            if call.action == "chown":
                self._check_waiting(cookie)
                uid, gid = (each & _UNCHANGED for each in arguments[call.value : call.value + 2])
                old_uid, old_gid = owner or (0, 0)
                uid = old_uid if uid == _UNCHANGED else uid
                gid = old_gid if gid == _UNCHANGED else gid
                self._change_owner(file, (uid, gid))
                return 0
            if owner is None:
                return None
            if call.action == "listxattr":
                answer, result = _other_attributes(file, room=arguments[call.value + 1])
            else:
                answer, result = self._status(file, call, arguments, owner), 0
            with open(f"{process}/mem", "r+b", buffering=0) as memory:
                self._check_waiting(cookie)
                os.pwrite(memory.fileno(), answer, ctypes.c_long(arguments[call.value]).value)
            return result
        finally:
            os.close(file)

    def _restart_after_signal(self, cookie: int, process: str, action: int) -> None:
        """Add SA_RESTART to the handler that a process is about to set for SIGCHLD.

        Without it, a child that ends would interrupt a `stat` that waits for us. No program
        expects that: dash would take it for a missing file.
        """
        with suppress(OSError, OverflowError), open(f"{process}/mem", "r+b", buffering=0) as memory:
            self._check_waiting(cookie)
            place = action + _SA_FLAGS_OFFSET  # if it only asks, there is nothing to read there
            flags = int.from_bytes(os.pread(memory.fileno(), 8, place), sys.byteorder)
            os.pwrite(memory.fileno(), struct.pack("Q", flags | _SA_RESTART), place)

    def _check_waiting(self, cookie: int) -> None:
        """Raise OSError if the caller has gone, since its pid may now be another's."""
        fcntl.ioctl(self._listener, _IS_VALID, struct.pack("Q", cookie))

    def _owner_of(self, file: int) -> Owner | None:
        status = os.fstat(file)
        if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            return recorded_owner(f"/proc/self/fd/{file}", follow=True)
        return self._links.get((status.st_dev, status.st_ino), (None, None))[1]

    def _change_owner(self, file: int, owner: Owner) -> None:
        path = f"/proc/self/fd/{file}"
        os.chown(path, -1, -1)  # like any chown, this copies the file up and clears setuid
        status = os.fstat(file)
        if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            try:
                record_owner(path, owner)
            except OSError as error:
                if error.errno != errno.ENOTSUP:  # such as in /dev/shm, which no layer keeps
                    raise
            return
        key = (status.st_dev, status.st_ino)
        if key in self._links:
            os.close(self._links.pop(key)[0])
        if owner != (0, 0):
            self._links[key] = (os.dup(file), owner)

    def _status(self, file: int, call: _Call, arguments: list[int], owner: Owner) -> bytes:
        """Return what the kernel would answer, if the file had this owner."""
        if call.action == "statx":
            status, offset = ctypes.create_string_buffer(_STATX_SIZE), _STATX_OWNER_OFFSET
            _system_call(self._machine.statx, file, b"", _AT_EMPTY_PATH, arguments[3], status)
        else:
            status = ctypes.create_string_buffer(self._machine.stat_size)
            offset = self._machine.owner_offset
            _system_call(self._machine.fstat, file, status)
        struct.pack_into("II", status, offset, *owner)
        return status.raw


def _main(link_owners: str, *command: str) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    machine = _MACHINES[os.uname().machine]
    ours, theirs = socket.socketpair()

    def hand_over() -> None:
        listener = _install_filter(machine)
        socket.send_fds(theirs, [b"."], [listener])

    try:
        child = subprocess.Popen(command, close_fds=False, preexec_fn=hand_over)
    except subprocess.SubprocessError:
        sys.exit("seccomp: this process may not supervise the system calls of its children")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    supervisor = _Supervisor(machine, socket.recv_fds(ours, 1, 1)[1][0])
    supervisor.serve(child.pid)
    status = child.wait()
    with open(link_owners, "w") as stream:
        json.dump(supervisor.link_owners(), stream)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
