"""Interrupts a running job."""

import fcntl
import os
import signal
import subprocess
import termios
from contextlib import suppress

from .hosts import wait_until
from .jobs import Outcome
from .ranks import column, is_running

STUBBORN = """
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
report()
time.sleep(600)
"""


def interrupt(command, ranks, number, folder):
    """Waits for `ranks` reports, signals, and waits until all their processes have ended.

    SIGINT is typed as Ctrl-C on a terminal. Any other signal goes to the first process alone.
    """
    keyboard, terminal = os.openpty()
    log = folder / "output"

    def attach_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a suite in the background ignores it

    with log.open("w") as output:
        process = subprocess.Popen(
            [str(part) for part in command],
            cwd=folder,
            stdin=terminal,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=attach_terminal,
        )
    pids = []
    try:
        wait_until(lambda: log.read_text().count("REPORT") == ranks, f"the ranks (see {log})", 180)
        pids = column(log.read_text(), "pid")
        if number == signal.SIGINT:
            os.write(keyboard, b"\x03")
        else:
            process.send_signal(number)
        process.wait(60)
        wait_until(lambda: not any(map(is_running, pids)), f"the ranks to end (see {log})")
    finally:
        process.kill()
        process.wait()
        for pid in filter(is_running, pids):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        os.close(keyboard)
        os.close(terminal)
    return Outcome(process.returncode, log.read_text())
