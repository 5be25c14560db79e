"""A stand-in for Nova's metadata service, which checks signatures as Nova does."""

import hashlib
import hmac
import json
import threading
from contextlib import suppress
from socketserver import ThreadingMixIn

from tests.support.standins import QuietHandler, StandIn

SECRET = "s3cret # and %"


class _Handler(QuietHandler):
    def do_GET(self):
        nova, instance = self.server, self.headers.get("X-Instance-ID", "")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        seen = {"line": f"{self.command} {self.path}", "body": body, "headers": dict(self.headers)}
        nova.seen.append(seen)
        right = hmac.new(nova.secret.encode(), instance.encode(), hashlib.sha256).hexdigest()
        status = 200 if self.headers.get("X-Instance-ID-Signature") == right else 403
        content = json.dumps({"uuid": instance}).encode()
        missing = 0
        match self.path.rpartition("/")[2]:
            case "slow":
                nova.go_on.wait(60)
            case "huge":
                content = bytes(2 * 1024 * 1024)
            case "short":
                missing = 1
            case digits if digits.isdecimal():
                status = int(digits)
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content) + missing))
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(content)

    do_POST = do_GET


class Nova(ThreadingMixIn, StandIn):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(_Handler)
        self.secret = SECRET
        self.seen = []
        self.go_on = threading.Event()

    def __exit__(self, *exception):
        self.go_on.set()
        super().__exit__(*exception)
