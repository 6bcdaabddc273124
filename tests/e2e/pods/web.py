"""Answers with the name of its node, and the client's address as it saw it."""

import os
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

QUIET_SECONDS = 5

asked = threading.Event()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        asked.set()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{os.environ['NODE_NAME']} {self.client_address[0]}".encode())

    def log_message(self, *_: object) -> None:
        pass


signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
server = ThreadingHTTPServer(("", 8080), Handler)
server.daemon_threads = False
threading.Thread(target=server.serve_forever, daemon=True).start()
signal.sigwait([signal.SIGTERM])
if os.environ.get("CLOSE_ON_SIGTERM"):
    # As most servers do: it takes no new connection, and finishes those that it has.
    server.socket.shutdown(socket.SHUT_RD)
    server.shutdown()
    server.server_close()
else:
    # Drain, as a well-behaved server does: the proxies hear of the deletion no sooner than kubelet.
    while asked.wait(QUIET_SECONDS):
        asked.clear()
