"""The private folder that holds the segments, and the names of the files in it."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from dataclasses import dataclass, field

from pyobserver._signals import let_handlers_pass
from pyobserver.events.errors import HubError
from pyobserver.events.names import NAME

_FILE = re.compile(rf"({NAME})@([0-9a-f]{{12}})(?:\.(\d{{1,10}}-[0-9a-f]{{12}}))?\.([a-z]+)")

CONTROL, RING, READER, DRAFT = "hub", "ring", "reader", "new"
JOURNALS, RUNS, SOCKET = "journals", "runs", "sock"


def hub_folder() -> str:
    return ensure_folder(os.path.abspath(os.environ.get("PYOBSERVER_DIR") or _default_folder()))


def ensure_folder(folder: str) -> str:
    """Make it if need be. Raises HubError unless it is this user's alone."""
    try:
        with contextlib.suppress(FileExistsError):
            os.makedirs(folder, 0o700)
        status = os.lstat(folder)
    except OSError as error:
        let_handlers_pass(error)
        message = f"cannot use {folder} for hubs ({error.strerror}): set PYOBSERVER_DIR"
        raise HubError(error.errno, message) from None
    check_private(folder, status, is_folder=True)
    return folder


def _default_folder() -> str:
    if os.path.isdir("/dev/shm"):
        return f"/dev/shm/pyobserver-{os.geteuid()}"
    import tempfile

    return os.path.join(tempfile.gettempdir(), f"pyobserver-{os.geteuid()}")


def check_private(path: str, status: os.stat_result, *, is_folder: bool = False) -> None:
    if stat.S_ISLNK(status.st_mode):
        fault = "is a symlink"
    elif not (stat.S_ISDIR if is_folder else stat.S_ISREG)(status.st_mode):
        fault = "is not a folder" if is_folder else "is not a regular file"
    elif status.st_uid != os.geteuid():
        fault = f"belongs to another user (uid {status.st_uid}, and we are {os.geteuid()})"
    elif status.st_mode & 0o077:
        mode, wanted = stat.S_IMODE(status.st_mode), "700" if is_folder else "600"
        fault = f"is open to other users (mode {mode:o}; it must be {wanted})"
    else:
        return
    cure = "mend it, or set PYOBSERVER_DIR to a folder of your own"
    raise HubError(f"refusing {path}, which {fault}: {cure}")


@dataclass(frozen=True)
class Address:
    """A hub's name, from its first member to its last. `id` is random, so no file name repeats."""

    folder: str
    name: str
    id: str

    def path(self, role: str, member: str = "") -> str:
        return f"{self.folder}/{self.name}@{self.id}.{member}{'.' if member else ''}{role}"


@dataclass
class Files:
    """The members of an address by their files' role. The channel itself has the member ""."""

    by_role: dict[str, list[str]] = field(default_factory=dict)

    def __getitem__(self, role: str) -> list[str]:
        return self.by_role.get(role, [])


def list_files(folder: str, name: str | None = None) -> dict[Address, Files]:
    prefix = "" if name is None else f"{name}@"
    found: dict[tuple[str, str], Files] = {}
    try:
        file_names = os.listdir(folder)
    except FileNotFoundError:
        return {}
    except OSError as error:
        let_handlers_pass(error)
        raise HubError(error.errno, f"cannot list {folder}: {error.strerror}") from None
    for file_name in file_names:
        if file_name.startswith(prefix) and (match := _FILE.fullmatch(file_name)):
            hub, channel, member, role = match.groups("")
            files = found.get((hub, channel)) or found.setdefault((hub, channel), Files())
            files.by_role.setdefault(role, []).append(member)
    return {Address(folder, *key): found[key] for key in sorted(found)}


def files_of(address: Address) -> Files:
    return list_files(address.folder, address.name).get(address, Files())


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def pid_of(member: str) -> int:
    """The pid is only for display. Pids are reused, so a lock shows whether a member lives."""
    pid = member.partition("-")[0]
    return int(pid) if pid.isdecimal() else 0
