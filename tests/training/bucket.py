"""A mock of Cloud Storage's JSON API, and a run in it through Google's real clients.

The clients look for credentials on the network, so this runs only in a network namespace of its own.
"""

import base64
import email
import fcntl
import http.server
import itertools
import json
import os
import re
import socket
import struct
import sys
import threading
import urllib.parse

OBJECTS, UPLOADS, GENERATIONS = {}, {}, itertools.count(1)


def described(name):
    data, generation = OBJECTS[name]
    times = dict.fromkeys(("updated", "timeCreated"), "2026-01-01T00:00:00.000Z")
    numbers = {"size": str(len(data)), "generation": str(generation), "metageneration": "1"}
    return {"kind": "storage#object", "bucket": "bucket", "name": name, **numbers, **times}


def listing(prefix="", delimiter="", startOffset="", endOffset="\uffff", **_):
    names = sorted(name for name in list(OBJECTS) if name.startswith(prefix) and startOffset <= name < endOffset)
    deep = [name for name in names if delimiter and delimiter in name[len(prefix) :]]
    folders = sorted({name[: name.index(delimiter, len(prefix)) + 1] for name in deep})
    return {"kind": "storage#objects", "items": [described(n) for n in names if n not in deep], "prefixes": folders}


class Storage(http.server.BaseHTTPRequestHandler):
    def serve(self):
        url = urllib.parse.urlsplit(self.path)
        query, body = dict(urllib.parse.parse_qsl(url.query)), self.rfile.read(int(self.headers["Content-Length"] or 0))
        found = re.fullmatch(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?/?(.*)", url.path)
        if not found or found[1] != "bucket":
            code = 403 if found and found[1] == "private" else 404
            return self.reply(code, {"error": {"code": code, "message": self.responses[code][0]}})
        name = query.get("name") or urllib.parse.unquote(found[3])
        if query.get("uploadType") == "multipart":
            parts = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body)
            about, body = (part.get_payload(decode=True) for part in parts.get_payload())
            name = json.loads(about)["name"]
        generation = str(OBJECTS.get(name, (b"", 0))[1])
        if query.get("ifGenerationMatch", generation) != generation:
            return self.reply(412, {})
        if url.path.startswith("/upload"):
            return self.upload(name, query, body)
        if not name:
            return self.reply(200, listing(**query) if found[2] else {"name": "bucket"})
        if name not in OBJECTS:
            return self.reply(404, {"error": {"code": 404, "message": "No such object"}})
        if self.command == "DELETE":
            del OBJECTS[name]
            return self.reply(204, b"")
        if query.get("ifGenerationNotMatch") == generation:
            return self.reply(304, b"")
        return self.download(name) if query.get("alt") == "media" else self.reply(200, described(name))

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def upload(self, name, query, body):
        if "upload_id" in query:
            name, before = UPLOADS[query["upload_id"]]
            UPLOADS[query["upload_id"]] = name, (body := before + body)
            if self.headers["Content-Range"].endswith("*"):
                return self.reply(308, b"", {"Range": f"bytes=0-{len(body) - 1}"})
        elif query["uploadType"] == "resumable":
            UPLOADS[key := str(next(GENERATIONS))] = name or json.loads(body)["name"], b""
            return self.reply(200, {}, {"Location": f"http://{self.headers['Host']}{self.path}&upload_id={key}"})
        OBJECTS[name] = body, next(GENERATIONS)
        return self.reply(200, described(name) | {"crc32c": checksum(body)})

    def download(self, name):
        data, generation = OBJECTS[name]
        headers = {"x-goog-generation": generation, "x-goog-metageneration": 1}
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            return self.reply(200, data, headers)
        start, end = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
        return self.reply(206, data[start : end + 1], headers | {"Content-Range": f"bytes {start}-{end}/{len(data)}"})

    def reply(self, code, body, headers=None):
        kind, body = ("octet-stream", body) if isinstance(body, bytes) else ("json", json.dumps(body).encode())
        self.send_response(code)
        for key, value in {
            "Content-Length": len(body),
            "Content-Type": f"application/{kind}",
            **(headers or {}),
        }.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def checksum(data):
    import google_crc32c

    return base64.b64encode(google_crc32c.value(data).to_bytes(4)).decode()


def serve_in_place_of_google():
    assert [name for _, name in socket.if_nameindex() if not name.startswith(("sit", "tunl"))] == ["lo"]
    with socket.socket() as control:
        fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS: up
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Storage)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    host = f"127.0.0.1:{server.server_port}"
    os.environ.update(dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"), host))
    os.environ.update(dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{host}"))
    os.environ.update(FSSPEC_GCS=json.dumps({"token": "anon"}), GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false", no_proxy="*")


def run_and_resume(local):
    import pytest

    from mmpo_jax import evaluate, report
    from mmpo_jax.errors import UserError
    from mmpo_jax.training import train
    from tests.tiny import smoke
    from tests.training.test_train import untimed

    def config(steps):
        return smoke("lookup", steps=steps, checkpoint_every=1, keep_checkpoints=2, eval__every=1)

    train(config(2), "gs://bucket/run")
    del OBJECTS["run/checkpoints/step_000002/commit_success.txt"]  # as if it had died in mid-save
    resumed = train(config(3), "gs://bucket/run")
    assert untimed(resumed.metrics) == untimed(train(config(3), local).metrics)
    assert {name.split("/")[2] for name in OBJECTS if re.match("run/checkpoints/.+/.", name)} == {
        "step_000002",
        "step_000003",
    }
    evaluate.main(["--workdir=gs://bucket/run"])
    report.main(["gs://bucket/run", "--out=gs://bucket/all.html"])
    kept = {"/".join(name.split("/")[:2]) for name in OBJECTS}
    assert kept >= {"all.html", *(f"run/{name}" for name in os.listdir(local) if name != ".lock"), "run/evaluations"}
    for bucket in ("private", "missing"):
        with pytest.raises(UserError, match=bucket):
            train(config(1), f"gs://{bucket}/run")


if __name__ == "__main__":
    serve_in_place_of_google()
    run_and_resume(sys.argv[1])
