"""A proxy on loopback that tunnels every CONNECT to one local port, whatever host it names."""

import contextlib
import select
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Tunnel(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.asked.append((self.path, self.headers["Proxy-Authorization"]))
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        near = self.connection
        with socket.create_connection(self.server.target) as far, contextlib.suppress(OSError):
            while True:
                ready = select.select([near, far], [], [])[0][0]
                if not (data := ready.recv(1 << 16)):
                    return
                (far if ready is near else near).sendall(data)


@contextlib.contextmanager
def tunnelling_proxy(port, certificates=None):
    """It has a `url`, and `asked`: each tunnel's target and credentials."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Tunnel) as server:
        if certificates:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            certificates.server.configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.target, server.asked = ("127.0.0.1", port), []
        server.url = f"{'https' if certificates else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
