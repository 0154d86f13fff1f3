"""Runs llama.cpp, one process for each model, and changes which of them gets new requests."""

import collections
import contextlib
import http.client
import json
import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

PROGRAM = "/opt/llama/bin/llama-server"
STATE = Path("/var/lib/model")
# A link to the model that has been swapped in. With none, the template's own serves.
CHOICE = STATE / "current"
LOAD_SECONDS = 540


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Engine:
    """It has answered a first request by the time that it exists."""

    def __init__(self, path: Path) -> None:
        with open(path, "rb") as file:
            if file.read(4) != b"GGUF":
                raise Refusal(422, f"{path.name} is not a GGUF file")
        self.path, self.name, self.requests = path, path.name.removesuffix(".gguf"), 0
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port: int = free.getsockname()[1]
        options = f"--host 127.0.0.1 --port {self.port} --threads {os.cpu_count()} --no-webui --offline --cache-ram 0 --fit off"
        command = [PROGRAM, *options.split(), "--ctx-size", os.environ["MODEL_CONTEXT"], "--alias", self.name, "--model", str(path)]
        # It ends with the thread that started it, so that is one which lasts as long as it does.
        started, self.said = threading.Event(), collections.deque[str](maxlen=40)
        self.keeper = threading.Thread(target=self.keep, args=(["setpriv", "--pdeathsig", "KILL", *command], started), daemon=True)
        self.keeper.start()
        started.wait()
        # If the two do not fit in RAM, this is the one to go.
        self.volunteer(1000)
        try:
            self.wait_until_it_answers()
        except BaseException:
            self.stop()
            raise
        self.volunteer(0)

    def keep(self, command: list[str], started: threading.Event) -> None:
        try:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        finally:
            started.set()
        self.said.extend(self.process.stdout or [])
        self.process.wait()

    def volunteer(self, score: int) -> None:
        with contextlib.suppress(OSError):
            Path(f"/proc/{self.process.pid}/oom_score_adj").write_text(str(score))

    def connect(self, seconds: float | None = None) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=seconds)

    def wait_until_it_answers(self) -> None:
        deadline, probe = time.monotonic() + LOAD_SECONDS, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        while self.keeper.is_alive() and time.monotonic() < deadline:
            with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(self.connect(LOAD_SECONDS)) as engine:
                engine.request("POST", "/v1/chat/completions", json.dumps(probe))
                answer = engine.getresponse()
                if answer.status == 200:
                    return
                if answer.status != 503:
                    raise Refusal(422, f"{self.path.name} loads, but does not answer: {answer.read(500).decode(errors='replace')}")
            time.sleep(0.3)
        errors = [line.strip() for line in self.said if "error" in line.lower()]
        why = {None: "that takes too long", -9: "the sandbox has too little RAM"}.get(self.process.poll())
        raise Refusal(422, f"{self.path.name} does not load: {why or next(iter(errors), ''.join(self.said)[-500:])}")

    def stop(self) -> None:
        self.process.kill()
        self.keeper.join()


class Engines:
    def __init__(self) -> None:
        self.current: Engine | None = None
        self.changed = threading.Condition()
        # Held for the whole of a swap, with its upload.
        self.swapping = threading.Lock()
        self.reviving = threading.Lock()

    def begin(self) -> None:
        """A model that was swapped in may have been deleted since."""
        if CHOICE.is_symlink():
            try:
                self.current = Engine(CHOICE.readlink())
            except (OSError, Refusal) as error:
                print(f"the template's model serves instead: {error}", flush=True)
        # Of a split model, the first part leads to the others.
        if not self.current and (own := min(Path("/models").glob("*.gguf"), default=None)):
            self.current = Engine(own)
        self.tidy()

    @contextlib.contextmanager
    def use(self) -> Iterator[Engine]:
        with self.reviving:
            if (crashed := self.current) and not crashed.keeper.is_alive():
                fresh = Engine(crashed.path)
                with self.changed:
                    self.current, spare = (fresh, crashed) if self.current is crashed else (self.current, fresh)
                spare.stop()
        with self.changed:
            if not (engine := self.current):
                raise Refusal(503, "it has no model yet; give it one with `dormouse model swap`")
            engine.requests += 1
        try:
            yield engine
        finally:
            with self.changed:
                engine.requests -= 1
                self.changed.notify_all()

    def swap(self, path: Path) -> Engine:
        new, staged = Engine(path), STATE / "next"
        try:
            staged.unlink(missing_ok=True)
            staged.symlink_to(path)
            staged.replace(CHOICE)
            os.sync()
        except OSError:
            new.stop()
            raise
        with self.changed:
            old, self.current = self.current, new
        if old:
            threading.Thread(target=self.retire, args=(old,), daemon=True).start()
        return new

    def retire(self, old: Engine) -> None:
        with self.changed:
            self.changed.wait_for(lambda: old.requests == 0)
        old.stop()

    def tidy(self) -> None:
        """Deletes the uploads that are not chosen. An engine that is finishing its requests has its file open."""
        for file in STATE.glob("upload-*/*"):
            if not (CHOICE.is_symlink() and CHOICE.readlink() == file):
                file.unlink()
                file.parent.rmdir()
