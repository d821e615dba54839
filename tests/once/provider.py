"""An imitation of a provider, in threads, so that sync clients can call it too. It is the judge."""

import json
import threading
import time
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LOSE, DROP, HANG = "lose the reply", "drop the request", "commit, and never answer"
CUT, CUT_CHUNKS = "commit, and send half a body", "commit, and send half of the chunks"
FAIL_AFTER = "commit, and answer 503"


class Provider(ThreadingHTTPServer):
    """`script` says what befalls the next requests to a path. A number is a status, and no more."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.made, self.requests = defaultdict(list), defaultdict(list), []
        self.lag, self.padding, self.honours_keys = 0, 0, False
        self.ended = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.ended.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # Clients hang up on purpose.

    def counts(self):
        return {path.strip("/"): len(made) for path, made in self.made.items() if made}

    def visible(self, path):
        return [it["reply"] for it in self.made[path] if it["at"] + self.lag <= time.monotonic()]

    def commit(self, path, key):
        made = self.made[path]
        if not (same := [it for it in made if self.honours_keys and key and it["key"] == key]):
            reply = {"id": f"{path.rpartition('/')[2]}_{len(made) + 1}", "note": "x" * self.padding}
            made.append({"reply": reply, "key": key, "at": time.monotonic()})
        return (same or made)[-1]["reply"]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def serve(self):
        provider, path = self.server, self.path.partition("?")[0]
        length = int(self.headers.get("Content-Length", 0))
        if len(self.rfile.read(length)) < length:
            return
        provider.requests.append((self.command, path))
        step = provider.script[path].pop(0) if provider.script[path] else None
        self.close_connection = isinstance(step, str)
        if isinstance(step, int):
            self.reply(step, {"error": {"message": "scripted"}})
        elif self.command == "GET":
            self.reply(200, {})
        elif step != DROP:
            made = provider.commit(path, self.headers.get("Idempotency-Key"))
            if step == HANG:
                provider.ended.wait()
            elif step != LOSE:
                self.reply(503 if step == FAIL_AFTER else 200, made, step)

    def reply(self, status, content, step=None):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        if step == CUT_CHUNKS:
            self.send_header("Transfer-Encoding", "chunked")
            body = b"3\r\n" + body[:3] + b"\r\n"
        else:
            self.send_header("Content-Length", len(body) + 10 * (step == CUT))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body)

    do_GET = do_POST = do_PUT = serve
