"""Fuzzes the parsers that we wrote. Each may raise ValueError, and nothing else.

pip install atheris
python -m tests.fuzz {fatbin,splicer,nvidia-smi,reference,size} -max_total_time=60
"""

import gzip
import io
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import atheris

from tests.support.native import compile_library, fatbin

with atheris.instrument_imports(include=["imagebuild", "installer"]):
    from imagebuild.build.splicer import InstallScheme, splice
    from imagebuild.model.sizes import flag_size, parse_size
    from imagebuild.oci.reference import Reference
    from imagebuild.oci.store import read_pieces
    from imagebuild.probe.fatbin import read_gpu_code
    from imagebuild.run.host import parse_listing

WHEEL = {
    "p/a": "aaaa" * 9,
    "p-1.data/scripts/s": "#!python\nx",
    "p-1.dist-info/WHEEL": "Wheel-Version: 1.0\n",
    "p-1.dist-info/RECORD": "p/a,sha256=x,3\n",
    "p-1.dist-info/entry_points.txt": "[console_scripts]\na=b:c\n",
}


def library_seeds(folder):
    compile_library(folder / "seed.so", gpu_code=fatbin(["80", "90a"], ["90"]))
    return [(folder / "seed.so").read_bytes()]


def wheel_seeds(_):
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2):
        with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
            for name, text in WHEEL.items():
                archive.writestr(name, text)
        yield stream.getvalue()


def try_library(data, _):
    with suppress(ValueError):
        read_gpu_code(io.BytesIO(data))


def try_wheel(data, folder):
    wheel, own = folder / "p.whl", folder / "own"
    wheel.write_bytes(data)
    try:
        with own.open("wb") as stream:
            layer = splice({"p": wheel}, InstallScheme.for_python("3.12"), stream)
    except ValueError:
        return
    tar = gzip.decompress(b"".join(read_pieces(layer.pieces, [own, wheel])))
    assert len(tar) == layer.content.size


def try_listing(data, _):
    listing = parse_listing(data.decode(errors="replace"))
    assert bool(listing.gpus) != bool(listing.driver_problem)


def round_trip(parse, write):
    def attempt(data, _):
        try:
            value = parse(data.decode(errors="replace"))
        except ValueError:
            return
        assert parse(write(value)) == value

    return attempt


TARGETS = {
    "fatbin": (try_library, library_seeds),
    "splicer": (try_wheel, wheel_seeds),
    "nvidia-smi": (try_listing, lambda _: [b"0, NVIDIA H800, 535.104.05, 9.0\n"]),
    "reference": (
        round_trip(Reference.parse, str),
        lambda _: [b"debian:12", b"[::1]:5000/a/b:c@sha256:" + b"0" * 64],
    ),
    "size": (round_trip(parse_size, flag_size), lambda _: [b"1.5 GiB", b"8g"]),
}


def main(name, *options):
    attempt, seeds = TARGETS[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder, corpus = Path(scratch), Path(scratch, "corpus")
        corpus.mkdir()
        for number, seed in enumerate(seeds(folder)):
            (corpus / str(number)).write_bytes(seed)
        atheris.Setup([name, *options, str(corpus)], lambda data: attempt(data, folder))
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
