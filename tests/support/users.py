"""An ordinary user with no range of uids, for tests that run as root.

The user sees this Python and this checkout even where they are under a private folder such as
/root. That is done in a mount namespace, so nothing on the host changes.
"""

import os
import stat
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from imagebuild.util.files import remove_folder

UID = 54321  # in neither the host's /etc/passwd nor /etc/subuid
CHECKOUT = Path(__file__).parents[2]


@dataclass(frozen=True)
class OrdinaryUser:
    home: Path  # which has the user's cache. Put the user's projects here too, and `give` them

    @property
    def environment(self):
        kept = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
        return {**kept, "HOME": str(self.home), "TMPDIR": str(self.home), "USER": "ordinary"}

    def give(self, path):
        """Make the user the owner of a file, or of a folder and all that is in it."""
        subprocess.run(["chown", "-hR", f"{UID}:{UID}", path], check=True)
        return path

    def command(self, *arguments, showing=()):
        """Return a command that runs as the user, who also sees the paths in `showing`."""
        needed = [Path(sys.base_prefix), Path(sys.prefix), CHECKOUT, self.home, *showing]
        private, binds = set(), []
        for path in sorted({Path(each).resolve() for each in needed}):
            for folder in reversed(path.parents):
                if not folder.stat().st_mode & stat.S_IXOTH:
                    if folder not in private:
                        private.add(folder)
                        binds += ["--tmpfs", folder]
                    binds += ["--dir", path.parent, "--bind", path, path]
                    break
        for name, entry in [
            ("passwd", f"x:{UID}:{UID}::{self.home}:/bin/sh"),
            ("group", f"x:{UID}:"),
        ]:
            with_account = self.home / f".{name}"  # Apptainer needs one
            with_account.write_text(f"{Path('/etc', name).read_text()}ordinary:{entry}\n")
            binds += ["--ro-bind", with_account, f"/etc/{name}"]
        become = [
            "setpriv",
            f"--reuid={UID}",
            f"--regid={UID}",
            "--clear-groups",
            "--inh-caps=-all",
        ]
        view = ["bwrap", "--dev-bind", "/", "/", *binds, "--cap-add", "ALL"]
        return [*map(str, [*view, *become, *arguments])]

    def run(self, *arguments, showing=(), env=None, cwd=None, **options):
        """Run a program as the user, and capture its output. `env` adds variables."""
        return subprocess.run(
            self.command(*arguments, showing=showing),
            env={**self.environment, **(env or {})},
            cwd=cwd or self.home,
            capture_output=True,
            text=True,
            **options,
        )

    def imagebuild(self, *arguments, **options):
        """Run the real `imagebuild` command as the user."""
        return self.run(sys.executable, "-m", "imagebuild", *arguments, **options)


@contextmanager
def ordinary_user():
    """Yield a user with an empty home, which goes away after the block. Needs root and bwrap."""
    user = OrdinaryUser(Path(tempfile.mkdtemp(prefix="imagebuild-user-")))
    try:
        user.give(user.home)
        yield user
    finally:
        remove_folder(user.home)
