"""The bundle of certificate authorities to trust: the host's and the site's."""

import hashlib
import re
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

from imagebuild.model.errors import InputError
from imagebuild.util.files import (
    cache_folder,
    decode,
    open_input,
    scratch_until_exit,
    write_atomically,
)

PEM = re.compile(r"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----")
_DER_START = b"\x30\x82"


def temporary_bundle(authorities: Iterable[Path]) -> Path:
    """Return a bundle of the host's authorities and these, which goes when the process ends."""
    return _write_bundle(_public_scratch(), authorities)


def kept_bundle(authorities: Iterable[Path]) -> Path:
    """Return the same bundle in the cache, for a container that outlasts this process."""
    return _write_bundle(cache_folder("certificates"), authorities)


@cache
def _public_scratch() -> Path:
    folder = scratch_until_exit()
    folder.chmod(0o755)  # apt reads the bundle as another user
    return folder


def _write_bundle(folder: Path, authorities: Iterable[Path]) -> Path:
    import wassima

    trusted = PEM.findall(wassima.generate_ca_bundle())
    for path in dict.fromkeys(authorities):
        trusted += certificates_in(path, checked=set(trusted))
    text = "\n".join(dict.fromkeys(trusted)) + "\n"
    bundle = folder / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.pem"
    if not bundle.is_file() or bundle.read_bytes() != text.encode():
        write_atomically(bundle, text)
    return bundle


def certificates_in(path: Path, checked: Collection[str] = ()) -> list[str]:
    """Return a file's certificates as PEM, and never a private key that it also holds.

    Those in `checked` are not parsed again: a variable often names the host's whole bundle.
    """
    import ssl

    with open_input(path) as stream:
        data = stream.read()
    try:
        if data.startswith(_DER_START):
            found = [ssl.DER_cert_to_PEM_cert(data).strip()]
        else:
            text = decode(data)
            found = PEM.findall(text)
            if not found or len(found) != text.count("-----BEGIN CERTIFICATE-----"):
                raise ValueError("a certificate is missing or damaged")
        if unchecked := [pem for pem in found if pem not in checked]:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.load_verify_locations(cadata="\n".join(unchecked))
    except (ValueError, ssl.SSLError):
        raise InputError(
            f"{path} holds no readable certificate, or a damaged one.",
            "Name the CA's certificate, as PEM or DER.",
        ) from None
    return found
