"""The fake pool's XML-RPC ends, one for each host: logins, redirects, TLS and injected faults."""

import contextlib
import errno
import socket
import socketserver
import threading
import uuid
import xmlrpc.client
from http.server import BaseHTTPRequestHandler

from tests.support.xen_xapi import MESSAGES, Failure

USERNAME, PASSWORD = "root", "s3cret <&> #pass"
LOGIN, LOGOUT = "session.login_with_password", "session.logout"


class _HangUp(Exception):
    pass


class Wire:
    def __init__(self, xapi, addresses, tls):
        self.xapi = xapi
        self.addresses = addresses
        self.tls = tls
        self.master = addresses[0]
        self.lock = threading.RLock()
        self.sessions = set()
        self.calls = []
        """The name of each method that was called, on any host."""
        self.silent = False
        """While true, requests are read and never answered."""
        self.down = set()
        """Addresses that hang up on every request."""
        self._hooks = []
        self._connections = set()
        self._servers = []

    def start(self):
        while len(self._servers) < len(self.addresses):
            port = self.port if self._servers else 0
            try:
                self._servers.append(_Server((self.addresses[len(self._servers)], port), self))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                while self._servers:
                    self._servers.pop().server_close()
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()

    def stop(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    @property
    def port(self):
        return self._servers[0].server_address[1]

    def before(self, method, action, *, skip=0, times=1):
        """Run `action` as a call arrives. Other calls go on meanwhile."""
        self._hooks.append([("before", method), action, skip, times])

    def after(self, method, action, *, skip=0, times=1):
        """Run `action` when a call has succeeded, before it is answered."""
        self._hooks.append([("after", method), action, skip, times])

    def fail(self, method, *description, skip=0, times=1):
        self.before(method, lambda: _throw(Failure(*description)), skip=skip, times=times)

    def lose_answer(self, method):
        self.after(method, lambda: _throw(_HangUp()))

    def answer(self, address, method, arguments):
        self.calls.append(method)
        if address in self.down:
            raise _HangUp
        try:
            self._run_hooks("before", method)
            with self.lock:
                value = self._call(address, method, arguments)
            self._run_hooks("after", method)
        except Failure as failure:
            return {"Status": "Failure", "ErrorDescription": list(failure.args)}
        return {"Status": "Success", "Value": value}

    def _call(self, address, method, arguments):
        if method == LOGIN:
            counts = (2, 3, 4)
        elif method == LOGOUT or method in MESSAGES:
            counts = (1 if method == LOGOUT else 1 + len(MESSAGES[method].parameters),)
        else:
            raise Failure("MESSAGE_METHOD_UNKNOWN", method)
        if len(arguments) not in counts:
            expected, received = str(counts[-1]), str(len(arguments))
            raise Failure("MESSAGE_PARAMETER_COUNT_MISMATCH", method, expected, received)
        if address != self.master:
            raise Failure("HOST_IS_SLAVE", self.master)
        if method == LOGIN:
            for argument in arguments:
                self.xapi.check("login", "string", argument)
            if arguments[:2] != (USERNAME, PASSWORD):
                raise Failure("SESSION_AUTHENTICATION_FAILED", arguments[0], "wrong password")
            self.sessions.add(session := f"OpaqueRef:{uuid.uuid4()}")
            return session
        self.xapi.check("session_id", "string", arguments[0])
        if arguments[0] not in self.sessions:
            raise Failure("SESSION_INVALID", arguments[0])
        if method == LOGOUT:
            self.sessions.remove(arguments[0])
            return ""
        return self.xapi.call(method, *arguments[1:])

    def _run_hooks(self, *event):
        due = []
        with self.lock:
            for hook in self._hooks:
                if hook[0] == event and hook[2]:
                    hook[2] -= 1
                elif hook[0] == event and hook[3]:
                    hook[3] -= 1
                    due.append(hook[1])
        for action in due:
            action()


def _throw(error):
    raise error


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, address, wire):
        self.wire = wire
        super().__init__(address, _Handler)

    def finish_request(self, request, client_address):
        wire = self.wire
        with contextlib.suppress(OSError, _HangUp):
            if wire.tls:
                request = wire.tls.wrap_socket(request, server_side=True)
            wire._connections.add(request)
            try:
                super().finish_request(request, client_address)
            finally:
                wire._connections.discard(request)
                request.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        wire = self.server.wire
        arguments, method = xmlrpc.client.loads(
            self.rfile.read(int(self.headers["Content-Length"]))
        )
        if wire.silent:
            self.rfile.read()  # Until the client gives up.
            raise _HangUp
        answer = wire.answer(self.server.server_address[0], method, arguments)
        body = xmlrpc.client.dumps((answer,), methodresponse=True).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/xml")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
