"""What the stand-ins for Nova's HTTP services have in common."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


class QuietHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


class StandIn(HTTPServer):
    """It listens on the loopback of the namespace that it is made in, and serves once entered."""

    def __init__(self, handler, port=0):
        super().__init__(("127.0.0.1", port), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def server_bind(self):
        self.socket.bind(self.server_address)  # Without looking its own name up.
        self.server_port = self.socket.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
