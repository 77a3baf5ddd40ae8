"""Hashes a user's file, and reads it back only as it was when it was hashed."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from imagebuild.model.errors import FailedError
from imagebuild.model.recipe import CopiedFile
from imagebuild.model.sizes import MIB
from imagebuild.util.files import file_digest, open_input


def copied(path: Path) -> CopiedFile:
    """Describe a file or a link, without holding its contents."""
    if path.is_symlink():
        return CopiedFile(path, 0o777, _link_digest(_read_link(path)), is_link=True)
    status = path.stat()
    return CopiedFile(path, status.st_mode & 0o755, file_digest(path), size=status.st_size)


def checked_chunks(file: CopiedFile) -> Iterator[bytes]:
    """Yield a file's `size` bytes. Raise FailedError, at the latest at their end, if it changed."""
    if not file.path.is_file():
        raise _changed(file)
    digest = hashlib.sha256()
    size = 0
    with open_input(file.path) as stream:
        while chunk := stream.read(MIB):
            size += len(chunk)
            if size > file.size:
                raise _changed(file)
            digest.update(chunk)
            yield chunk
    if (size, digest.hexdigest()) != (file.size, file.sha256):
        raise _changed(file)


def checked_link(file: CopiedFile) -> str:
    """Return a link's target. Raise FailedError if it changed."""
    if file.path.is_symlink():
        target = _read_link(file.path)
        if _link_digest(target) == file.sha256:
            return target
    raise _changed(file)


def _read_link(path: Path) -> str:
    return os.readlink(path)  # noqa: PTH115 (a Path would tidy it)


def _link_digest(target: str) -> str:
    return hashlib.sha256(os.fsencode(target)).hexdigest()


def _changed(file: CopiedFile) -> FailedError:
    return FailedError(
        f"{file.path} changed during the build.",
        "Build again, and until it ends edit no file of the image and switch no branch.",
    )
