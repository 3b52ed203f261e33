"""Giving a new file or folder the permissions of the one that it will replace."""

import contextlib
import os
import shutil
from pathlib import Path

_ACLS = "system.posix_acl_access", "system.posix_acl_default"


def copy_owner(old: Path, new: Path) -> None:
    """Copy the group and the owner. Raises PermissionError if this user may not give `new` to them."""
    wanted, present = old.stat(), new.stat()
    if wanted.st_gid != present.st_gid:
        os.chown(new, -1, wanted.st_gid)
    if wanted.st_uid != present.st_uid:
        os.chown(new, wanted.st_uid, -1)


def copy_mode(old: Path, new: Path) -> None:
    """Copy the mode, and on Linux the access control lists."""
    for name in _ACLS if hasattr(os, "removexattr") else ():
        with contextlib.suppress(OSError):  # there is none unless `new` inherited one
            os.removexattr(new, name)
    try:
        shutil.copystat(old, new)
        os.utime(new)  # copystat also copied the times
    except OSError:
        # Drives such as exFAT refuse, and have one mode for all files anyway.
        if new.stat().st_mode != old.stat().st_mode:
            raise
