"""An S3 server on loopback that takes 20 ms for a request, and transfers 25 MB/s in each connection.

It keeps the objects in memory and computes no checksum, so it leaves the CPU to its clients.
"""

import re
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape, unescape

REQUEST_SECONDS, BYTES_PER_SECOND = 0.02, 25e6
URL = "s3://bench"
MODIFICATION_TIME = "2027-01-01T00:00:00.000Z"
objects, uploads = {}, {}


def format_element(name, *children):
    return f"<{name}>{''.join(map(str, children))}</{name}>"


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def handle_request(self):
        start_time, url = time.monotonic(), urlsplit(self.path)
        key, query = unquote(url.path).lstrip("/").partition("/")[2], dict(parse_qsl(url.query, True))
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        if len(body) < size:  # The client was killed.
            self.close_connection = True
            return
        time.sleep(max(0, start_time + REQUEST_SECONDS + size / BYTES_PER_SECOND - time.monotonic()))
        status, reply, headers = getattr(self, f"answer_{self.command.lower()}")(key, query, body)
        reply = reply.encode() if isinstance(reply, str) else reply
        if self.command != "HEAD":
            time.sleep(len(reply) / BYTES_PER_SECOND)
        self.send_response(status)
        headers = {"Content-Length": len(reply), "ETag": '"0"', "Last-Modified": self.date_time_string(0), **headers}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    def answer_get(self, key, query, _):
        if not key:
            return 200, list_objects(query.get("prefix", ""), query.get("delimiter")), {}
        if (data := objects.get(key)) is None:
            return 404, format_element("Error", format_element("Code", "NoSuchKey")), {}
        if not (match := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, {}
        start, end = int(match[1]), min(len(data), int(match[2] or len(data)) + 1)
        return 206, memoryview(data)[start:end], {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}

    answer_head = answer_get

    def answer_put(self, key, query, body):
        if "uploadId" in query:
            uploads[query["uploadId"]][int(query["partNumber"])] = body
        elif source := self.headers.get("x-amz-copy-source"):
            objects[key] = objects[unquote(source).lstrip("/").partition("/")[2]]
            return 200, format_element("CopyObjectResult"), {}
        elif key:
            objects[key] = body
        return 200, "", {}

    def answer_post(self, key, query, body):
        if "uploads" in query:
            uploads[upload_id := uuid.uuid4().hex] = {}
            return 200, format_element("InitiateMultipartUploadResult", format_element("UploadId", upload_id)), {}
        if "uploadId" in query:
            objects[key] = b"".join(part for _, part in sorted(uploads.pop(query["uploadId"]).items()))
            return 200, format_element("CompleteMultipartUploadResult", format_element("ETag", '"0"')), {}
        for deleted_key in re.findall("<Key>(.*?)</Key>", body.decode()):
            objects.pop(unescape(deleted_key), None)
        return 200, format_element("DeleteResult"), {}

    def answer_delete(self, key, query, _):
        (uploads if "uploadId" in query else objects).pop(query.get("uploadId", key), None)
        return 204, "", {}


def list_objects(prefix, delimiter):
    entries = {}
    for key, data in sorted(objects.copy().items()):
        if key.startswith(prefix) and delimiter and delimiter in key[len(prefix) :]:
            directory = key[: key.index(delimiter, len(prefix)) + 1]
            entries[directory] = format_element("CommonPrefixes", format_element("Prefix", escape(directory)))
        elif key.startswith(prefix):
            fields = {"Key": escape(key), "Size": len(data), "LastModified": MODIFICATION_TIME, "ETag": '"0"'}
            entries[key] = format_element("Contents", *map(format_element, fields, fields.values()))
    return format_element("ListBucketResult", format_element("KeyCount", len(entries)), *entries.values())


@contextmanager
def run_slow_store():
    """Yield the environment variables for its clients."""
    server = subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    try:
        endpoint = f"http://127.0.0.1:{int(server.stdout.readline())}"
        env = {
            f"{prefix}AWS_{key}": "dummy" for prefix in ("", "FLYTE_") for key in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY")
        }
        yield env | {"FLYTE_AWS_ENDPOINT": endpoint, "AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
    finally:
        server.kill()
        server.wait()


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 256
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
