"""Spoiling an image with one thin layer, and reading the report on it."""

import io
import json
import secrets
import tarfile
from contextlib import contextmanager
from pathlib import Path

from imagebuild.model.finding import Severity
from imagebuild.model.report import Status
from imagebuild.oci.image import Image
from tests.support.backends import backends_on
from tests.support.native import compile_library


@contextmanager
def altered(
    engine, image, *, files=None, remove=(), env=None, labels=None, in_store=False, settings=()
):
    """The id of an engine's image with paths removed, then `files` (bytes, text or paths) put in.

    The new image is in the engine too, or else `in_store`. `settings` are such as User.
    """
    files = dict(files or {})
    for path in map(Path, remove):
        replaced = str(path) in files
        files[str(path / ".wh..wh..opq" if replaced else path.with_name(f".wh.{path.name}"))] = b""
    name = f"imagebuild-test-altered:{secrets.token_hex(4)}"
    with backends_on(engine) as backends:
        images = backends.default().images
        sound = images.read(images.find(image).id)
        layer = backends.store.keep_tar([_archive(files)])
        config = json.loads(sound.config)
        config["config"].update(settings)
        settings = config["config"]
        settings["Env"] = [f"{k}={v}" for k, v in (sound.info.environment | (env or {})).items()]
        settings["Labels"] = {**sound.info.labels, **(labels or {})}
        config["rootfs"]["diff_ids"].append(layer.diff_id)
        config["history"] = [{"comment": name} for _ in config["rootfs"]["diff_ids"]]
        if in_store:
            images = backends.without_engine.images
        written = images.write(Image(json.dumps(config).encode(), (*sound.layers, layer)), [name])
        try:
            yield written.id
        finally:
            images.remove(name)


def _archive(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path, content in files.items():
            if isinstance(content, Path):
                archive.add(content, path.lstrip("/"))
                continue
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(path.lstrip("/"))
            member.size, member.mode = len(data), 0o755
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def by_name(checks):
    return {check.name: check for check in checks}


def failures(checks):
    """The causes of each check that failed, by its name."""
    return {
        check.name: {f.cause.value for f in check.findings if f.severity is Severity.ERROR}
        for check in checks
        if check.status is Status.FAILED
    }


def causes(checks):
    return set().union(*failures(checks).values())


def library_for_a_newer_glibc(folder):
    """It asks for a symbol version that no glibc has."""
    libc = compile_library(
        folder / "libc.so.6", "void future(void) {}", symbol_version="GLIBC_2.99"
    )
    source = "void future(void); void use(void) { future(); }"
    return compile_library(folder / "libfuture.so", source, needs=[libc])
