"""What the parsers of NumPy and Arrow files share."""

import contextlib
from collections.abc import Iterator

from gtpipe.errors import GtpipeError
from gtpipe.perception.io.limits import MAX_ROWS
from gtpipe.perception.io.source_files import Damage, is_system_failure


@contextlib.contextmanager
def parsing(format: str, errors: tuple[type[Exception], ...]) -> Iterator[None]:
    """Turn these errors of a library's parser into Damage, unless the system is at fault."""
    try:
        yield
    except errors as error:
        if isinstance(error, GtpipeError) or is_system_failure(error):
            raise
        raise Damage(f"it is cut off, or is not {format} file ({str(error).strip()[:120]})") from None


def check_row_count(count: int) -> None:
    """Raise Damage for a file that claims too many rows."""
    if count > MAX_ROWS:
        raise Damage(f"it has {count:,} rows, more than the limit of {MAX_ROWS:,} for one file")
