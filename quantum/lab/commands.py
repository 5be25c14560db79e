"""Running a user's command in a place as if the shell had run it there."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from quantum.lab import linux
from quantum.lab.places import Place, environment

_PASSED_ON = {
    signal.SIGALRM,
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
_SI_KERNEL = 0x80


def become(place: Place, command: Sequence[str]) -> NoReturn:
    """Run the command with this process's streams and folder, and end as it ends.

    Only a child can enter a pid namespace, so this process stays to stand in for it.
    """
    try:
        folder = Path.cwd()
    except FileNotFoundError:
        folder = Path("/")
    place.enter(children=True)
    with suppress(OSError):  # It may be in the machine's /run, which is hidden here.
        os.chdir(folder)
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if not (child := os.fork()):
        linux.signal_when_parent_dies(signal.SIGKILL)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _execute(command)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        heard = signal.sigwaitinfo(awaited)
        # A terminal sends Ctrl-C to the child as well, and a second one may mean more.
        typed = heard.si_code == _SI_KERNEL and heard.si_signo != signal.SIGHUP
        if heard.si_signo != signal.SIGCHLD and not typed:
            os.kill(child, heard.si_signo)
    if (status := os.waitstatus_to_exitcode(ended[1])) < 0:
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)


def _execute(command: Sequence[str]) -> NoReturn:
    try:
        os.execvpe(command[0], list(command), environment())
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        print(f"Error: Cannot run {command[0]!r}: {reason}.", file=sys.stderr, flush=True)
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)
