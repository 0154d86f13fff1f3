"""`server.py PORT` serves /predict, /model and OpenAI's routes, from whichever model is the current one."""

import contextlib
import http.client
import json
import select
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from engines import STATE, Engine, Engines, Refusal

OPTIONS = ("max_tokens", "temperature", "seed", "stop")
MAX_REQUEST = 16 << 20
CHUNK = 1 << 20
ENGINES = Engines()


def describe(engine: Engine | None) -> dict[str, str | None]:
    return {"model": engine.name if engine else None, "path": str(engine.path) if engine else None}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are nobody's business."""

    def serve(self) -> None:
        self.unread, self.is_answering = self.chunks(), False
        try:
            try:
                self.route(urlsplit(self.path).path)
            except (OSError, ValueError, http.client.HTTPException) as error:
                raise Refusal(502, f"that failed: {error}") from error
        except Refusal as refusal:
            self.close_connection = True
            with contextlib.suppress(OSError, ValueError):
                # A client that is still sending would not get to read the answer.
                for _ in self.unread:
                    pass
                if not self.is_answering:
                    self.answer(refusal.status, {"code": refusal.status, "message": str(refusal), "error": {"message": str(refusal)}})

    do_GET = do_POST = do_PUT = serve

    def route(self, path: str) -> None:
        match self.command, path:
            case "POST", "/predict":
                self.predict(self.object(self.body(), ("prompt", "system", *OPTIONS)))
            case "PUT" | "POST", "/model":
                self.swap()
            case "GET", "/model" | "/health":
                self.answer(200, describe(ENGINES.current))
            case _ if path.startswith("/v1/"):
                self.relay()
            case _:
                raise Refusal(404, "there are POST /predict, GET and PUT /model, and OpenAI's routes under /v1")

    def chunks(self) -> Iterator[bytes]:
        is_chunked = "chunked" in self.headers.get("transfer-encoding", "").lower()
        while left := int(self.rfile.readline(100).split(b";")[0], 16) if is_chunked else int(self.headers.get("content-length", 0)):
            while left > 0:
                if not (chunk := self.rfile.read(min(left, CHUNK))):
                    raise ConnectionError("the request was cut short")
                left -= len(chunk)
                yield chunk
            if not is_chunked:
                return
            self.rfile.readline(100)
        if is_chunked:
            self.rfile.readline(100)

    def body(self, start: bytes = b"") -> bytes:
        for chunk in self.unread:
            if len(start := start + chunk) > MAX_REQUEST:
                raise Refusal(413, f"a request may be {MAX_REQUEST >> 20} MiB")
        return start

    def object(self, body: bytes, known: tuple[str, ...]) -> dict[str, Any]:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(body), dict):
                if unknown := [name for name in value if name not in known]:
                    raise Refusal(400, f"unknown field `{unknown[0][:80]}`; this route takes {', '.join(known)}")
                return value
        raise Refusal(400, "the body must be a JSON object")

    def answer(self, status: int, value: Any) -> None:
        body, self.is_answering = json.dumps(value).encode(), True
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    @contextlib.contextmanager
    def ask(self, path: str, body: bytes) -> Iterator[http.client.HTTPResponse]:
        """Hanging up on llama.cpp makes it stop, which it should when our own client has gone."""
        with ENGINES.use() as engine, contextlib.closing(engine.connect()) as connection:
            connection.request(self.command, path, body, {"content-type": "application/json"})
            waiting = select.poll()
            waiting.register(connection.sock, select.POLLIN)
            waiting.register(self.connection, select.POLLRDHUP)
            if self.connection.fileno() in dict(waiting.poll()):
                raise ConnectionError("the client has gone")
            yield connection.getresponse()

    def predict(self, request: dict[str, Any]) -> None:
        if not isinstance(request.get("prompt"), str) or not isinstance(request.get("system", ""), str):
            raise Refusal(400, "`prompt` must be a string, and so must `system` if it is given")
        messages = [{"role": role, "content": request[key]} for role, key in (("system", "system"), ("user", "prompt")) if key in request]
        options = {key: request[key] for key in OPTIONS if key in request}
        with self.ask("/v1/chat/completions", json.dumps({"max_tokens": 512, **options, "messages": messages}).encode()) as reply:
            said = json.load(reply)
        if reply.status != 200:
            raise Refusal(reply.status, said["error"]["message"])
        self.answer(200, {"response": said["choices"][0]["message"]["content"], "model": said["model"]})

    def relay(self) -> None:
        with self.ask(self.path, self.body()) as reply:
            self.is_answering = True
            self.send_response(reply.status)
            self.send_header("content-type", reply.getheader("content-type", "application/json"))
            self.send_header("transfer-encoding", "chunked")
            self.end_headers()
            while chunk := reply.read1(CHUNK):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            self.wfile.write(b"0\r\n\r\n")

    def swap(self) -> None:
        if not ENGINES.swapping.acquire(blocking=False):
            raise Refusal(409, "another swap is under way")
        try:
            start = next(self.unread, b"")
            new = ENGINES.swap(self.named(start) if start.lstrip().startswith(b"{") else self.receive(start))
        except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
            raise Refusal(422, f"cannot read {error.filename}: {error.strerror}") from error
        finally:
            try:
                ENGINES.tidy()
            finally:
                ENGINES.swapping.release()
        self.answer(200, describe(new))

    def named(self, start: bytes) -> Path:
        if not isinstance(given := self.object(self.body(start), ("path",)).get("path"), str):
            raise Refusal(400, 'send {"path": FILE}, or the bytes of a GGUF file')
        path = (Path.home() / given).resolve(strict=True)
        if not path.is_file():
            raise Refusal(422, f"{path} is not a file")
        return path

    def receive(self, start: bytes) -> Path:
        name = Path(parse_qs(urlsplit(self.path).query).get("name", [""])[0]).name.strip(".") or "model.gguf"
        if shutil.disk_usage(STATE).free < int(self.headers.get("content-length", 0)):
            raise Refusal(507, "the sandbox's disk has no room for it")
        with open(path := Path(tempfile.mkdtemp(prefix="upload-", dir=STATE), name[-200:]), "wb") as file:
            file.write(start)
            file.writelines(self.unread)
        return path


class Server(ThreadingHTTPServer):
    request_queue_size = socket.SOMAXCONN


if __name__ == "__main__":
    try:
        ENGINES.begin()
    except Refusal as refusal:
        sys.exit(str(refusal))
    Server(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
