"""Each server, its certificate and the token. Every request is a read."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from quantum.client import Client
from quantum.errors import AgentNotFound, HTTPUnauthorized, QuantumError, Unreachable
from quantum.link import RENEW, Link
from quantum.model.hoststate import HostState
from quantum_agents import assembly, server
from quantum_agents.findings import Finding
from quantum_agents.remote.loop import EVERY_HOST, hosts_of
from quantum_agents.settings import AgentSettings

_PATIENCE_SECONDS = 10
_NOTICE_DAYS = 30


class Servers:
    def __init__(self, path: Path, settings: AgentSettings, host: str) -> None:
        """With no `host`, it is for all that the token names."""
        self._settings = settings
        self._trust = assembly.trust(path, settings)
        self.hosts = [] if host in ("", EVERY_HOST) else [host]
        self.state: HostState | None = None
        """None until a server has given it."""

    def examine(self) -> Iterator[Finding]:
        for url in self._settings.server:
            try:
                yield Finding("server", "passed", self._ask(url))
            except HTTPUnauthorized:
                yield Finding(
                    "server",
                    "failed",
                    f"{url} refuses the token as unknown, revoked or expired. Put one from "
                    "`quantum token create --host NAME` in [agent] token.",
                )
            except Unreachable as error:
                yield Finding("server", "failed", str(error))
                continue
            except QuantumError as error:
                yield Finding("server", "failed", f"{url} refuses: {error}")
            yield self._protection(url)

    def _ask(self, url: str) -> str:
        token, known = self._settings.token, []
        with Client(url, token, ca=self._trust, timeout=_PATIENCE_SECONDS) as client:
            self.hosts = self.hosts or [*hosts_of(client)]
            for host in self.hosts:
                with suppress(AgentNotFound):
                    self.state = HostState().updated(server.get_state(client, host))
                    known.append(host)
        new = ", ".join(host for host in self.hosts if host not in known)
        rest = f" Not registered yet: {new}." if new else ""
        return f"{url} takes the token for {', '.join(self.hosts)}.{rest}"

    def _protection(self, url: str) -> Finding:
        try:
            with closing(Link(url, self._trust)) as link:
                end = link.certificate_end(_PATIENCE_SECONDS)
        except OSError as error:
            return Finding("certificate", "not checked", f"{url} has stopped answering: {error}.")
        if end is None:
            if _is_loopback(urlsplit(url).hostname or ""):
                return Finding("certificate", "not checked", f"{url} is on this machine.")
            return Finding(
                "certificate",
                "warning",
                f"{url} has no TLS, so the token crosses the network in clear. Run `quantum cert "
                "create NAME` on the server, and use https:// here.",
            )
        lasts = f"That of {url} is good until {time.strftime('%Y-%m-%d', time.gmtime(end))}."
        if end - time.time() > _NOTICE_DAYS * 86400:
            return Finding("certificate", "passed", lasts)
        return Finding("certificate", "warning", f"{lasts} {RENEW}")


def _is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ip_address(name).is_loopback
    return name == "localhost"
