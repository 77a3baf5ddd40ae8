"""Who a command runs as, by the rules of Docker's --user."""

from dataclasses import dataclass
from typing import Final

from imagebuild.engine.sandbox import NotStartedError

_HIGHEST_ID: Final = 2**31 - 1


@dataclass(frozen=True)
class Account:
    """A user of an image."""

    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str

    @property
    def is_root(self) -> bool:
        """Whether both its user and its group are root."""
        return self.uid == 0 and self.gid == 0


def find_account(user: str, passwd: str, group: str) -> Account:
    """Return the account for `USER[:GROUP]`, given the image's /etc/passwd and /etc/group."""
    user_name, _, group_name = user.partition(":")
    user_name = user_name or "0"
    if row := _find_row(passwd, user_name, 7):
        name, uid, gid, home = row[0], _id_of(row[2], "user"), _id_of(row[3], "group"), row[5]
    else:
        name, uid, gid, home = "", _id_of(user_name, "user"), 0, "/"
    if group_name:
        row = _find_row(group, group_name, 4)
        gid = _id_of(row[2] if row else group_name, "group")
    groups = [gid]
    if name and not group_name:
        for row in _rows(group, 4):
            if name in row[3].split(","):
                groups.append(_id_of(row[2], "group"))
    return Account(uid, gid, tuple(groups), home or "/")


def _rows(table: str, width: int) -> list[list[str]]:
    rows = []
    for line in table.splitlines():
        if line.count(":") >= 2 and not line.startswith("#"):
            fields = line.strip().split(":")
            rows.append(fields + [""] * (width - len(fields)))
    return rows


def _find_row(table: str, name_or_id: str, width: int) -> list[str] | None:
    column = 2 if name_or_id.isdecimal() else 0
    for row in _rows(table, width):
        if row[column] == name_or_id:
            return row
    return None


def _id_of(text: str, kind: str) -> int:
    if not text.isdecimal() or len(text) > len(str(_HIGHEST_ID)) or int(text) > _HIGHEST_ID:
        raise NotStartedError(f"The image has no {kind} `{text}`.")
    return int(text)
