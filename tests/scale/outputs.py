"""An export's files as values that can be compared."""

from pathlib import Path


def exported(folder):
    """Without the record of the commit, which only a bucket has."""
    files = {file.relative_to(folder).as_posix(): file for file in filter(Path.is_file, folder.rglob("*"))}
    return {name: file.read_bytes() for name, file in files.items() if not name.startswith(".gtpipe-commits/")}
