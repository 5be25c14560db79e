"""Lets one caller at a time, on any machine, change a VLAN's network and its NICs.

xapi has no transactions, and `network.destroy` silently takes with it a VIF that has been created
but not yet plugged. So callers take turns. Each writes a key of its own in the pool's
`other_config`, and goes ahead if it then sees no other. The value says when the key lapses, by the
master's clock, so that a caller that died does not block the rest for ever.
"""

import calendar
import itertools
import math
import random
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from quantum.errors import PlugError
from quantum_vif_drivers.xenapi.session import Session


class VlanLocks:
    def __init__(self, timeout: float) -> None:
        # A holder works for one timeout and tidies for another. The clock shows whole seconds.
        self._lease = math.ceil(2 * timeout) + 1
        self._owner = uuid.uuid4().hex
        self._turns = itertools.count()
        self._threads: dict[int | None, threading.Lock] = {}

    @contextmanager
    def held(self, session: Session, vlan: int | None) -> Iterator[None]:
        threads = self._threads.setdefault(vlan, threading.Lock())
        if not threads.acquire(timeout=max(session.seconds_left, 0)):
            raise _busy(vlan)
        try:
            ((pool, record),) = session.call("pool.get_all_records").items()
            prefix = f"quantum-lock-{vlan}-"
            # Never used twice, so a late removal cannot take away a later lock.
            key = f"{prefix}{self._owner}-{next(self._turns)}"
            try:
                while not self._claim(session, pool, record["master"], prefix, key):
                    if session.seconds_left < 0.5:
                        raise _busy(vlan)
                    time.sleep(random.uniform(0.01, 0.2))
                yield
            finally:
                with session.tidying():
                    session.call("pool.remove_from_other_config", pool, key)
        finally:
            threads.release()

    def _claim(self, session: Session, pool: str, master: str, prefix: str, key: str) -> bool:
        now = _seconds(session.call("host.get_servertime", master))
        session.call("pool.add_to_other_config", pool, key, str(now + self._lease))
        for other, lapses in session.call("pool.get_other_config", pool).items():
            if other == key or not other.startswith(prefix):
                continue
            # One of our own is left over from a time when the pool was out of reach.
            if self._owner not in other and lapses.isdecimal() and int(lapses) >= now:
                session.call("pool.remove_from_other_config", pool, key)
                return False
            session.call("pool.remove_from_other_config", pool, other)
        return True


def _seconds(moment: object) -> int:
    digits = re.sub(r"\D", "", str(moment))[:14]
    return calendar.timegm(time.strptime(digits, "%Y%m%d%H%M%S"))


def _busy(vlan: int | None) -> PlugError:
    return PlugError(
        f"another caller was changing VLAN {vlan} for the whole timeout. Try again: "
        "if that caller has died, its lock lapses after twice its timeout."
    )
