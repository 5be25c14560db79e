"""Carries out the server's orders to plug and unplug NICs, for one host of any kind."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from quantum.errors import PlugError, PlugUncertain, QuantumError
from quantum.hints import lead
from quantum.model.hoststate import Order, Outcome, PortReport
from quantum.vif import VifDriver

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.5, 30.0
_GRACE_SECONDS = 2.0  # A switch that is just starting has faults that pass by themselves.


@dataclass
class _Job:
    order: Order
    inherited: bool
    """It was open when the agent started, so an earlier agent may have carried it out."""
    refusal: str | None = None
    """Why the host cannot take the NIC: empty if it can, and None until that is known."""
    refused_at: float = 0
    done: bool = False
    due: float = 0
    pause: float = _FIRST_RETRY_SECONDS


class Runner:
    """Each instance that has work gets a thread, so a guest that hangs holds up no other."""

    def __init__(
        self, drivers: Mapping[str, VifDriver], tell: Callable[[Order, Outcome], None]
    ) -> None:
        """`tell` is called on the instance's thread, and must not raise."""
        self._drivers = drivers
        self._tell = tell
        self._change = threading.Condition()
        self._jobs: dict[str, _Job] = {}
        self._busy: set[str] = set()
        self._first = True

    def want(
        self, orders: Sequence[Order], statuses: Mapping[str, PortReport] | None = None
    ) -> None:
        """Take all the open orders, as the server last gave them. It does not block.

        If `statuses` is given, a plug waits for a call in which it has the plug's port, and
        fails with that port's reason unless the host is ready for it.
        """
        with self._change:
            self._jobs = {
                order.id: self._jobs.get(order.id) or _Job(order, inherited=self._first)
                for order in orders
            }
            self._first = False
            for job in self._jobs.values():
                order = job.order
                if statuses is None or order.action == "unplug":
                    job.refusal = ""
                elif status := statuses.get(order.vif.port_id):
                    if not job.refusal:
                        job.refused_at = time.monotonic()
                    job.refusal = "" if status.ready or status.wired else status.reason
                if not job.done and order.instance not in self._busy:
                    threading.Thread(target=self._serve, args=[order.instance], daemon=True).start()
                    self._busy.add(order.instance)
            self._change.notify_all()

    def _serve(self, instance: str) -> None:
        while job := self._next(instance):
            order, outcome = job.order, self._carry_out(job)
            verdict = outcome.error or "done."
            level = logging.WARNING if outcome.error else logging.INFO
            subject = f"{lead(order.request_id)}Port {order.vif.port_id}"
            log.log(level, "%s, %s %r: %s", subject, order.action, instance, verdict)
            job.done = order.action == "plug" or not outcome.error
            job.due = time.monotonic() + job.pause
            job.pause = min(job.pause * 2, _LAST_RETRY_SECONDS)
            self._tell(order, outcome)

    def _next(self, instance: str) -> _Job | None:
        """An unplug that keeps failing lets later orders by, or it would bar the guest for good."""
        with self._change:
            while jobs := [
                job
                for job in self._jobs.values()
                if job.order.instance == instance and not job.done
            ]:
                now = time.monotonic()
                job = next((job for job in jobs if job.due <= now), None)
                waits = [job.due - now for job in jobs if job.due > now]
                if job and job.refusal is not None:
                    if not job.refusal or now >= job.refused_at + _GRACE_SECONDS:
                        return job
                    waits.append(job.refused_at + _GRACE_SECONDS - now)
                self._change.wait(min(waits, default=None))
            self._busy.discard(instance)
            return None

    def _carry_out(self, job: _Job) -> Outcome:
        order = job.order
        try:
            driver = self._driver(order.vif.driver)
            if refusal := job.refusal:
                raise PlugError(refusal)
            if order.action == "unplug":
                driver.unplug(order.vif, order.instance)
                return Outcome(order_id=order.id)
            live = driver.plug(order.vif, order.instance)
        except Exception as error:
            clean = isinstance(error, PlugError) and not isinstance(error, PlugUncertain)
            uncertain = order.action == "plug" and (job.inherited or not clean)
            return Outcome(order_id=order.id, error=_reason(order, error), uncertain=uncertain)
        try:
            description = driver.describe(order.vif)
        except Exception as error:  # The guest has its NIC all the same.
            log.warning("Cannot describe port %s. %s", order.vif.port_id, _reason(order, error))
            description = ""
        return Outcome(order_id=order.id, live=bool(live), description=_sendable(description))

    def _driver(self, name: str) -> VifDriver:
        if name not in self._drivers:
            raise PlugError(
                f"The agent does not run the VIF driver '{name}', only: "
                f"{', '.join(self._drivers)}. Check `hypervisor` under [agent]."
            )
        return self._drivers[name]


def _reason(order: Order, error: Exception) -> str:
    if isinstance(error, QuantumError) and str(error):
        return _sendable(error)
    log.error("The VIF driver '%s' has a fault.", order.vif.driver, exc_info=error)
    return _sendable(f"The VIF driver '{order.vif.driver}' failed: {type(error).__name__}: {error}")


def _sendable(text: object) -> str:
    """Text that JSON cannot hold, or too much of it, would hold up every later report."""
    return str(text)[:16384].encode(errors="replace").decode()
