"""The `anyknn` command. Each command imports its libraries when it runs, so that `--help` starts fast."""

import io
import os
import signal
import sys
from contextlib import suppress


def main() -> None:
    from .app import run

    # Handled like Ctrl-C, so that the temporary output file is removed. nohup's SIG_IGN is preserved.
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may not cover a label
    if status := run(sys.argv[1:]):
        # Reader threads may be inside Arrow or blocked on input, which would crash interpreter shutdown.
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(status)
