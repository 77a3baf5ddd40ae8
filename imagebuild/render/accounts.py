"""Creates the users that an image and its steps run as, in time for the steps that need them."""

import re
import shlex
from collections.abc import Sequence

from imagebuild.addons import content_of
from imagebuild.model.cell import Cell, ShellStep

_MAKES_ACCOUNTS = re.compile(r"\b(useradd|adduser|groupadd|addgroup)\b")


def has_other_user(cell: Cell) -> bool:
    """Return True if an image or one of its steps runs as another user than root."""
    users = [cell.start.user, *(step.user for step in content_of(cell).shell_steps)]
    return any(user.partition(":")[0] not in ("", "0", "root") for user in users)


def account_command(user: str) -> str:
    """Return shell text that creates a user and a group, if they are names that the image lacks."""
    name, _, group = user.partition(":")
    calls = []
    if name not in ("", "root") and not name.isdecimal():
        name = shlex.quote(name)
        # useradd refuses a name that a group has already, unless it is told to use that group.
        own_group = f"$(getent group {name} > /dev/null && echo --gid={name})"
        calls.append(f"getent passwd {name} || useradd --create-home {own_group} {name}")
    if group not in ("", "root") and not group.isdecimal():
        group = shlex.quote(group)
        calls.append(f"getent group {group} || groupadd {group}")
    return " && ".join(calls)


def first_to_need(user: str, steps: Sequence[ShellStep]) -> int:
    """Return the place of the first step that needs a user, or one past the last if none does.

    It runs as the user, or names it as `chown` does. The account is made no sooner, since an
    earlier step may make it in its own way.
    """
    name = user.partition(":")[0]
    named = re.compile(rf"(?<![\w./-]){re.escape(name)}(?![\w./-])")
    for position, step in enumerate(steps):
        if step.user.partition(":")[0] == name:
            return position
        is_made_later = any(_MAKES_ACCOUNTS.search(later.run) for later in steps[position:])
        if named.search(step.run) and not is_made_later:
            return position
    return len(steps)
