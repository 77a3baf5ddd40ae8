"""What a container gets from its host: lasting caches, an account, and the site's certificates.

`run.sh` makes the same files in the same folder, so the two share their caches.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from imagebuild.engine.interface import ContainerSpec
from imagebuild.engine.program import EngineProgram
from imagebuild.launchers.launch import (
    CA_BUNDLE,
    CA_NAMES,
    CACHE,
    END_OF_RECORD,
    HOME,
    READ_IMAGE,
    Mount,
    cache_suffix,
)
from imagebuild.model.errors import InputError
from imagebuild.oci.image import ImageInfo
from imagebuild.run.options import Caller, RunOptions
from imagebuild.site.certificates import PEM
from imagebuild.util.files import cache_folder, write_atomically

_PASSWD = "/etc/passwd"


def passwd_with(accounts: str, uid: int, gid: int, name: str) -> str | None:
    """Return an image's /etc/passwd with an account for a uid. None if it has one, or no file."""
    rows = [line.split(":") for line in accounts.split("\n") if line.count(":") >= 6]
    names = [row[0] for row in rows]
    if "root" not in names or str(uid) in (row[2] for row in rows):
        return None
    name = name if re.fullmatch(r"[\w.-]+", name, re.ASCII) else "user"
    login = f"{name}{uid}" if name in names else name
    own = f"{login}:x:{uid}:{gid}::{HOME}:/bin/sh"
    return "".join(f"{line}\n" for line in (*map(":".join, rows), own))


def with_authorities(options: RunOptions, bundle: Path | None) -> RunOptions:
    """Add a bundle of certificates, and the variables by which programs find it."""
    if bundle is None:
        return options
    return replace(
        options,
        mounts=(Mount(str(bundle), CA_BUNDLE, read_only=True), *options.mounts),
        variables=(*(f"{name}={CA_BUNDLE}" for name in CA_NAMES), *options.variables),
    )


def is_news(fact: str) -> bool:
    """Return True the first time that a fact about this host comes up. A home may be shared."""
    with suppress(OSError, InputError):  # with no home to write in, it is news each time
        mark = cache_folder("told") / f"{os.uname().nodename}-{fact}"
        if mark.exists():
            return False
        mark.touch()
    return True


def with_own_home(options: RunOptions, image: str) -> RunOptions:
    """Give a third party's image its own home under Apptainer, which would mount the user's."""
    folder = cache_folder("containers")
    folder.chmod(0o700)
    home = folder / f"home{cache_suffix(image)}"
    home.mkdir(exist_ok=True)
    return replace(options, engine_flags=("--home", str(home), *options.engine_flags))


@dataclass(frozen=True)
class HostFiles:
    """Prepares the files for one start. Raises OSError if the cache cannot be written."""

    engine: EngineProgram
    image: ImageInfo | None  # None if it is not pulled yet
    options: RunOptions
    caller: Caller
    cache_suffix: str = ""  # set for a third party's image

    def added(self, bundle: Path | None) -> RunOptions:
        """Return the options with those files' mounts and variables. `bundle` is the site's."""
        folder = cache_folder("containers")
        folder.chmod(0o700)
        mounts = [*self._cache(folder)]
        if self.image:
            known = folder / f"image-{self.image.id.removeprefix('sha256:')}"
            if not (known.exists() and known.read_bytes().endswith(f"{END_OF_RECORD}\n".encode())):
                spec = ContainerSpec(self.image.id, ("sh", "-c", READ_IMAGE))
                succeeded, said = self.engine.run_container(spec)
                write_atomically(known, f"{said if succeeded else ''}\n{END_OF_RECORD}\n")
            text = known.read_text(errors="replace")
            mounts += self._account(known, text)
            text += bundle.read_text(errors="replace") if bundle else ""
            pems = "".join(f"{each}\n" for each in dict.fromkeys(PEM.findall(text)))
            bundle = _written(known.with_suffix(".pem"), pems) if pems else None
        options = replace(self.options, mounts=(*mounts, *self.options.mounts))
        return with_authorities(options, bundle)

    def give_new_volumes(self) -> None:
        """Make the container's user the owner of each volume that is new. Podman does so itself."""
        for mount in self.options.mounts:
            if mount.is_volume and self.image:
                ids = self._ids
                if ids:
                    owner = f"{ids[0]}:{ids[1]}"
                    self.engine.create_volume(mount.source, mount.target, self.image.id, owner)

    @property
    def _ids(self) -> tuple[int, int] | None:
        """The uid and the gid that Docker is told to run as, if it is not root's."""
        if self.engine.is_podman or self.engine.is_rootless:
            return None
        chosen = self.options.user or f"{self.caller.uid}:{self.caller.gid}"
        match = re.fullmatch(r"([1-9][0-9]{0,9})(?::([0-9]{1,10}))?", chosen)
        if not match:
            return None
        return (int(match[1]), int(match[2] or 0))

    def _is_mounted(self, *targets: str) -> bool:
        target = rf"[:=]({'|'.join(map(re.escape, targets))})/?([:, ]|$)"
        in_flags = any(re.search(target, flag) for flag in self.options.engine_flags)
        return in_flags or any(m.target.rstrip("/") in targets for m in self.options.mounts)

    def _cache(self, folder: Path) -> Iterator[Mount]:
        if not self.options.cache or self._is_mounted(HOME, CACHE):
            return
        keeps_user = self.caller.uid == 0 and not self.engine.is_rootless
        owner = self.options.user or (self.image.user if self.image and keeps_user else "")
        cache = folder / f"cache-{re.sub('[^A-Za-z0-9]', '-', owner or 'own')}{self.cache_suffix}"
        # Made here, or the engine would make the place of each mount, for root alone.
        places = [PurePosixPath()]
        for mount in self.options.mounts:
            target = PurePosixPath(mount.target)
            if target.is_relative_to(CACHE) and ".." not in target.parts:
                inside = target.relative_to(CACHE)
                places += reversed(inside.parents)
                if not Path(mount.source).is_file():
                    places.append(inside)
        for place in places:
            if not (cache / place).exists():
                (cache / place).mkdir(exist_ok=True)
                (cache / place).chmod(0o777)  # for any user. The folder above keeps others out
        yield Mount(str(cache), CACHE)

    def _account(self, known: Path, accounts: str) -> Iterator[Mount]:
        ids = None if self._is_mounted(_PASSWD) else self._ids
        if ids:
            text = passwd_with(accounts, *ids, self.caller.name)
            if text:
                path = _written(known.with_suffix(f".passwd-{ids[0]}"), text)
                yield Mount(str(path), _PASSWD, read_only=True)


def _written(path: Path, text: str) -> Path:
    if not path.exists() or path.read_text(errors="replace") != text:
        write_atomically(path, text)
    return path
