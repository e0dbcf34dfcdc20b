"""File servers on loopback."""

import asyncio
import logging
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def _running(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield f"127.0.0.1:{server.server_address[1]}"
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


@contextmanager
def http_server():
    """Serves `files`. Each request takes the next of `faults`: None, a status, or "cut" to stop half-way.

    It ignores ranges if `ranges` is False, and if it is None does not even say so. `sent` are more headers
    for each answer.
    """
    served = SimpleNamespace(files={}, faults=[], requests=[], headers=[], ranges=True, sent={})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests.append(self.path)
            served.headers.append(self.headers)
            fault = served.faults.pop(0) if served.faults else None
            body = served.files.get(self.path.partition("?")[0])
            if body is None or isinstance(fault, int):
                return self.send_error(fault if isinstance(fault, int) else 404)
            wanted = served.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            size = len(body)
            body = body[int(wanted[1]) : int(wanted[2]) + 1] if wanted else body
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Length", str(len(body)))
            if wanted:
                self.send_header("Content-Range", f"bytes {wanted[1]}-{wanted[2]}/{size}")
            for name, value in served.sent.items():
                self.send_header(name, value)
            if served.ranges is not None:
                self.send_header("Accept-Ranges", "bytes" if served.ranges else "none")
            self.end_headers()
            if self.command == "GET":
                with suppress(ConnectionError):  # the client may have wanted only the start
                    self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with _running(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as address:
        served.url = f"http://{address}"
        yield served


@contextmanager
def s3_server():
    """moto's S3, which counts the bytes of objects that it sends, and notes the access keys that ask."""
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    served, application = SimpleNamespace(sent=0, keys=[]), create_backend_app("s3")

    def counting(request, respond):
        served.keys += re.findall(r"Credential=([^/]+)", request.get("HTTP_AUTHORIZATION", ""))
        body = b"".join(application(request, respond))
        served.sent += len(body) if "HTTP_RANGE" in request else 0
        return [body]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with _running(make_server("127.0.0.1", 0, counting, threaded=True)) as address:
        served.options = {"endpoint_url": f"http://{address}", "key": "dummy", "secret": "dummy"}
        yield served


@contextmanager
def sftp_server(folder):
    """Gives the URL of `folder`, whose password is "hunter2"."""
    import asyncssh

    class Server(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return password == "hunter2"

    async def listen():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Server,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(folder)),
        )

    async def shut_down():
        server.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(listen())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"sftp://user:hunter2@127.0.0.1:{server.get_port()}"
    finally:
        asyncio.run_coroutine_threadsafe(shut_down(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
