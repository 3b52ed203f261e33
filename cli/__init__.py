"""The `gtpipe` command: parse, call the API, print."""

import contextlib
import signal
import sys


def main() -> None:
    """Run the command line. Nothing slow is imported before Ctrl-C is handled."""
    interrupts: list[object] = []

    def interrupt(number: int, frame: object) -> None:
        interrupts.append(number)
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores the signal
        signal.signal(signal.SIGINT, interrupt)
    try:
        _run()
    except (KeyboardInterrupt, Exception):
        if not interrupts:  # a library that is interrupted while it loads may raise an error of its own
            raise
        _fail("Interrupted.", 130)


def _run() -> None:
    from gtpipe.cli.commands import app

    if sys.stdout is None:
        _fail("Standard output is closed. Send it to a file instead.", 2)
    # A Windows pipe has a code page that cannot hold every label.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        try:
            app(prog_name="gtpipe")
        finally:
            sys.stdout.flush()
    except OSError as error:  # `reporting` has dealt with those of the work itself
        with contextlib.suppress(OSError):
            sys.stdout.close()  # or Python tries the rest again as it exits
        if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has seen enough
            sys.exit(1)
        _fail(f"The command's output cannot be written: {error.strerror}. Send it somewhere else.", 1)


def _fail(message: str, status: int) -> None:
    with contextlib.suppress(OSError):
        print(f"error: {message}", file=sys.stderr)
    sys.exit(status)
