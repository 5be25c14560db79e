"""Listens, and serves the app with uvicorn."""

import ipaddress
import socket
from collections.abc import Callable
from pathlib import Path

import uvicorn

from quantum import certificates
from quantum.api.front import Front
from quantum.errors import ConfigError
from quantum.server.assembly import Assembly
from quantum.server.connections import PATIENCE_SECONDS, Door
from quantum.server.settings import Listen, ServerSettings


class Serving:
    def __init__(self, assembly: Assembly) -> None:
        self._assembly = assembly
        self._server: _Server | None = None

    def run(self, ready: Callable[[str], None]) -> None:
        """Serve until stopped, or in the main thread until SIGTERM or SIGINT."""
        settings = self._assembly.settings
        certificate, key = _tls_files(settings)
        with (
            _listen(settings, secure=bool(certificate)) as sock,
            settings.folder.taken(),
            self._assembly.running() as app,
        ):
            url = settings.public_url or _own_url(settings.listen, sock, certificate)
            own = certificate and certificates.vouches_for_itself(certificate)
            trusted = certificate if own else None
            settings.folder.save_address(url, trusted, settings.auth, settings.database)
            front = Front(app)
            config = uvicorn.Config(
                front,
                interface="asgi3",
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                server_header=False,
                ssl_certfile=certificate,
                ssl_keyfile=key,
                timeout_keep_alive=PATIENCE_SECONDS,
                timeout_graceful_shutdown=5,
            )
            self._server = _Server(config, lambda: ready(url), front.release_parked)
            try:
                self._server.run([sock])
            finally:
                front.close()

    def stop(self) -> None:
        if self._server:
            self._server.should_exit = True


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, started: Callable[[], None], stopping: Callable[[], None]
    ) -> None:
        super().__init__(config)
        self._started = started
        self._stopping = stopping

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        await super().startup([])
        uvicorns = {"config": self.config, "server_state": self.server_state, "app_state": {}}
        self._door = Door(sockets[0], self.config.ssl, **uvicorns)
        self._door.open()
        self._started()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stopping()
        self._door.close()
        await super().shutdown()


def _tls_files(settings: ServerSettings) -> tuple[Path | None, Path | None]:
    certificate = settings.tls_certificate or settings.folder.certificate
    key = settings.tls_key or settings.folder.key
    if settings.tls_certificate is None and not certificate.exists():
        return None, None
    certificates.check_pair(certificate, key)
    return certificate, key


def _listen(settings: ServerSettings, *, secure: bool) -> socket.socket:
    wanted = settings.listen
    try:
        family, _, _, _, address = socket.getaddrinfo(*wanted, type=socket.SOCK_STREAM)[0]
        if not (
            secure or settings.allow_plain_http or ipaddress.ip_address(address[0]).is_loopback
        ):
            raise ConfigError(
                f"Refusing to listen on {wanted} without TLS: tokens would cross the network in "
                "clear. Run `quantum cert create NAME` first or, if something else protects the "
                "traffic, set `allow_plain_http = true` under [server]."
            )
        both = family == socket.AF_INET6 and wanted.is_wildcard
        sock = socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"Cannot listen on {wanted}: {reason}. Name another address with --listen."
        ) from None
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def _own_url(listen: Listen, sock: socket.socket, certificate: Path | None) -> str:
    """A URL that reaches this server, and that its certificate is good for."""
    host = listen.host
    names = certificates.names_in(certificate) if certificate else []
    if names and host not in names:
        host = names[0]
    elif listen.is_wildcard:
        host = "127.0.0.1"
    return f"{'https' if certificate else 'http'}://{Listen(host, sock.getsockname()[1])}"
