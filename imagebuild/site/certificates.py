"""Gathers every certificate authority that this site trusts into one file."""

import re
from collections.abc import Iterable
from pathlib import Path

from imagebuild.model.errors import InputError
from imagebuild.site.files import cache_folder, decode, write_atomically

# No library finds these. `ssl.get_default_verify_paths` names the bundle of Python's own OpenSSL,
# which in a conda or standalone build lacks the host's authorities. So does certifi's.
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Arch
    "/etc/pki/tls/certs/ca-bundle.crt",  # the dnf family
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",  # macOS, Alpine
)
_PEM = re.compile(r"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----")
_DER_START = b"\x30\x82"


def ca_bundle(authorities: Iterable[Path]) -> Path | None:
    """Return the host's own bundle, or a copy of it with the further `authorities`."""
    system = next((path for path in map(Path, _SYSTEM_BUNDLES) if path.is_file()), None)
    known = system and system.resolve()
    further = [path for path in dict.fromkeys(authorities) if path.resolve() != known]
    if not further:
        return system

    import hashlib

    import certifi

    files = [system or Path(certifi.where()), *further]
    text = "\n".join(dict.fromkeys(pem for path in files for pem in certificates_in(path))) + "\n"
    bundle = cache_folder("certificates") / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.pem"
    if not bundle.is_file():
        write_atomically(bundle, text)
    return bundle


def certificates_in(path: Path) -> list[str]:
    """Return a file's certificates as PEM, and never a private key that it also holds."""
    import ssl

    data = path.read_bytes()
    try:
        if data.startswith(_DER_START):
            found = [ssl.DER_cert_to_PEM_cert(data).strip()]
        else:
            found = _PEM.findall(decode(data))
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata="\n".join(found))
    except (ValueError, ssl.SSLError):
        raise InputError(
            f"{path} holds no readable certificate.", "Name the CA's certificate, as PEM or DER."
        ) from None
    return found
