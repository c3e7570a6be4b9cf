"""A relay in front of a test's own registry, through which the test sees and interrupts each request."""

import http.client
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def _body(request):
    if request.headers.get("Transfer-Encoding") != "chunked":
        return request.rfile.read(int(request.headers.get("Content-Length", 0)))
    body = b""
    while size := int(request.rfile.readline(), 16):
        body += request.rfile.read(size + 2)[:-2]
    request.rfile.readline()
    return body


@contextmanager
def relay(registry, intercept):
    """Yields the relay's HOST:PORT. `intercept(method, path)` may answer: (status, body, *headers)."""

    class Handler(BaseHTTPRequestHandler):
        def handle(self):
            with suppress(OSError, ValueError):  # the client may be killed at any moment
                # crane tries TLS first, and a handshake has no line ending to wait for.
                if self.rfile.peek(1)[:1].isalpha():
                    super().handle()
                else:  # as a registry answers; after a bare close, crane waits before it tries plain HTTP
                    self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        def forward(self):
            body = _body(self)
            if answer := intercept(self.command, self.path):
                status, headers, body = answer[0], answer[2:], answer[1]
            else:
                upstream = http.client.HTTPConnection(registry.host)
                sent = {name: value for name, value in self.headers.items() if name != "Transfer-Encoding"}
                upstream.request(self.command, self.path, body, sent)
                reply = upstream.getresponse()
                status, headers, body = reply.status, reply.getheaders(), reply.read()
                upstream.close()
            self.send_response_only(status)
            for name, value in headers:
                if name != "Transfer-Encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = forward

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
