"""The seccomp filter that keeps a command from what no namespace hides.

Those are the keyrings of the user who runs it, and typing into that user's terminal.
"""

import errno
import os
import struct
import termios
from typing import Final

# From linux/filter.h and linux/seccomp.h.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _SECOND_ARGUMENT = 0, 4, 24
_ALLOW: Final = (_RETURN, 0, 0, 0x7FFF0000)
_REFUSE: Final = (_RETURN, 0, 0, 0x00050000 | errno.EPERM)
_FIRST_OF_X32: Final = 0x40000000
_TIOCLINUX: Final = 0x541C
# For each machine's 64-bit and 32-bit programs: their audit code, `ioctl`, and `add_key`, which
# `request_key` and `keyctl` follow.
_NUMBERS: Final = {
    "x86_64": ((0xC000003E, 16, 248), (0x40000003, 54, 286)),
    "aarch64": ((0xC00000B7, 29, 217), (0x40000028, 54, 309)),
}


def refusing_filter() -> bytes:
    """Return the filter, as bubblewrap's --seccomp takes it."""
    steps: list[tuple[int, int, int, int]] = []
    for audit_code, ioctl, add_key in _NUMBERS[os.uname().machine]:
        checks = [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _FIRST_OF_X32), _REFUSE]
        for number in range(add_key, add_key + 3):
            checks += [(_IF_EQUAL, 0, 1, number), _REFUSE]
        checks += [(_IF_EQUAL, 1, 0, ioctl), _ALLOW, (_LOAD, 0, 0, _SECOND_ARGUMENT)]
        for request in (termios.TIOCSTI, _TIOCLINUX):
            checks += [(_IF_EQUAL, 0, 1, request), _REFUSE]
        checks.append(_ALLOW)
        steps += [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 0, len(checks), audit_code), *checks]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, _REFUSE])
