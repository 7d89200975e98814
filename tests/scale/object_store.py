"""A stand-in for Cloud Storage's JSON interface, on loopback. Objects are written whole: nothing can append.

Run as a script, it serves for as long as the command in its arguments runs, then prints its objects' names.
While a file named `faults` is in its folder, one request in ten fails. If that file holds the name of an
object, all fail for a minute from the first request that names it.
"""

import email
import itertools
import json
import os
import random
import re
import subprocess
import sys
import threading
import time
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OBJECTS, UPLOADS = {}, {}
GENERATIONS, LOCK = itertools.count(1), threading.Lock()
TIME = "2026-01-01T00:00:00.000Z"
CHANCE, OUTAGE, FAILED = random.Random(0), [], []


def fails(request):
    if not os.path.exists("faults"):
        return False
    with open("faults") as file:
        if not OUTAGE and (name := file.read()) and name in urllib.parse.unquote(request):
            OUTAGE.append(time.monotonic() + 60)
    return any(time.monotonic() < end for end in OUTAGE) or CHANCE.random() < 0.1


def described(bucket, name):
    data, generation = OBJECTS[name]
    fields = {"kind": "storage#object", "bucket": bucket, "name": name, "size": str(len(data))}
    return fields | {"generation": str(generation), "timeCreated": TIME, "updated": TIME}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def serve(self):
        url = urllib.parse.urlparse(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.bucket, listing, name = re.search(r"/b/([^/]+)(/o)?/?(.*)", url.path).groups()
        with LOCK:
            if fails(self.path):
                FAILED.append(self.path)
                answer = (503,)
            elif url.path.startswith("/upload"):
                answer = self.upload()
            elif name:
                answer = self.object(urllib.parse.unquote(name))
            else:
                answer = 200, self.listing() if listing else {"kind": "storage#bucket", "name": self.bucket}
        self.answer(*answer)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def answer(self, status, content=b"", headers=()):
        if status >= 400:
            content = {"error": {"code": status, "message": "refused"}}
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def conflicts(self, name):
        generation = str(OBJECTS.get(name, (b"", 0))[1])
        return self.query.get("ifGenerationMatch", generation) != generation

    def upload(self):
        kind, name, data = self.query.get("uploadType"), self.query.get("name"), self.body
        if kind == "resumable":
            number = str(next(GENERATIONS))
            UPLOADS[number] = name or json.loads(data)["name"], bytearray()
            place = f"http://{self.headers['Host']}/upload/storage/v1/b/{self.bucket}/o?upload_id={number}"
            return 200, b"", {"Location": place}
        if kind == "multipart":
            message = email.message_from_string(f"Content-Type: {self.headers['Content-Type']}")
            parts = data.split(b"--" + message.get_boundary().encode())[1:3]
            fields, data = (re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1][:-1] for part in parts)
            name = json.loads(fields)["name"]
        elif "upload_id" in self.query:
            name, data = UPLOADS[self.query["upload_id"]]
            data += self.body
            if self.headers["Content-Range"].endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
        if self.conflicts(name):
            return (412,)
        OBJECTS[name] = bytes(data), next(GENERATIONS)
        return 200, described(self.bucket, name)

    def object(self, name):
        if name not in OBJECTS:
            return (404,)
        data, generation = OBJECTS[name]
        if self.command not in ("GET", "DELETE"):  # Compose and rewrite, with which a client could append.
            return (405,)
        if self.conflicts(name):
            return (412,)
        if self.command == "DELETE":
            del OBJECTS[name]
            return (204,)
        if self.query.get("ifGenerationNotMatch") == str(generation):
            return (304,)
        if self.query.get("alt") != "media":
            return 200, described(self.bucket, name)
        headers = {"x-goog-generation": generation}
        if wanted := re.match(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
            first, last = wanted.groups()
            part = range(len(data))[int(first) : int(last or len(data)) + 1] if first else None
            part = range(len(data))[-int(last) :] if part is None else part
            headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{len(data)}"
            return (206, data[part.start : part.stop], headers) if part else (416,)
        return 200, data, headers

    def listing(self):
        prefix, items, folders = self.query.get("prefix", ""), [], set()
        for name in sorted(name for name in OBJECTS if name.startswith(prefix)):
            if not self.query.get("startOffset", "") <= name < self.query.get("endOffset", name + " "):
                continue
            head, slash, _ = name[len(prefix) :].partition("/")
            if slash and self.query.get("delimiter"):
                folders.add(f"{prefix}{head}/")
            else:
                items.append(described(self.bucket, name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}


class Server(ThreadingHTTPServer):
    def handle_error(self, *arguments):
        """A client may give up on a request."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(*arguments)


if __name__ == "__main__":
    server = Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    # Each client is pointed here, and kept from looking for credentials anywhere else.
    variables = {
        "STORAGE_EMULATOR_HOST": url,
        "TENSORSTORE_GCS_HTTP_URL": url,
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "GOOGLE_APPLICATION_CREDENTIALS": "/nonexistent",
        "NO_GCE_CHECK": "true",
        "FSSPEC_GS_TOKEN": "anon",
    }
    status = subprocess.run(sys.argv[1:], env=os.environ | variables).returncode
    print(f"{len(FAILED)} requests failed, in {len(OUTAGE)} outages and by chance.", file=sys.stderr)
    print(json.dumps(sorted(OBJECTS)))
    sys.exit(status)
