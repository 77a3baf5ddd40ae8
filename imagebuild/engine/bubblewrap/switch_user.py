"""Starts a command in a mounted image as a user other than root, which bubblewrap cannot.

    python -I -S switch_user.py DESCRIPTOR

The image need not have a program that could do it, so the host's Python does. The descriptor is of
a file that holds the request in JSON. If the command cannot start, the reason replaces that.
"""

import json
import os
import signal
import sys
import warnings  # noqa: F401 (`execvpe` imports it, when the host's files are out of reach)


def _main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    request = json.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
    os.ftruncate(descriptor, 0)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    step = "chroot"
    try:
        os.chroot(request["root"])
        os.chdir(request["folder"])
        step = "setuid"
        os.setgroups(request["groups"])
        os.setgid(request["gid"])
        os.setuid(request["uid"])
        step = f"execvp {request['arguments'][0]}"
        os.execvpe(request["arguments"][0], request["arguments"], request["environment"])
    except OSError as error:
        os.pwrite(descriptor, os.fsencode(f"{step}: {error.strerror}"), 0)
        sys.exit(1)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
