"""A small S3 store on loopback, which can be told to fail."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest

CODES = {400: "ValidationError", 403: "AccessDenied", 404: "NoSuchKey", 503: "SlowDown"}
PAGE = 100


class Bucket(ThreadingHTTPServer):
    """The bucket `shop`. `status(method, key, query)` may return an error's status for a request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.parts, self.requests = {}, {}, []
        self.status = lambda method, key, query: None
        self.address = f"127.0.0.1:{self.server_port}"

    def url(self, key):
        return f"s3://shop/{key}?endpoint_override={self.address}&scheme=http&region=us-east-1"

    def files(self):
        return {key: content for key, content in self.objects.items() if not key.endswith("/")}


@contextmanager
def running_bucket():
    with Bucket() as bucket, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        threading.Thread(target=bucket.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield bucket
        finally:
            bucket.shutdown()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        url, body = urlsplit(self.path), self.body()
        key = unquote(url.path).removeprefix("/shop").removeprefix("/")
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.server.requests.append((self.command, key, query))
        if status := self.server.status(self.command, key, query):
            self.fail(status)
        elif "list-type" in query:
            self.list(query)
        elif self.command in ("GET", "HEAD"):
            self.read(key)
        else:
            self.write(key, query, body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def body(self):
        if self.headers.get("Transfer-Encoding") == "chunked":
            body = unchunked(self.rfile)
        else:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return unchunked(BytesIO(body)) if "aws-chunked" in self.headers.get("Content-Encoding", "") else body

    def list(self, query):
        prefix, names = query.get("prefix", ""), set()
        for key in self.server.objects:
            if key.startswith(prefix):
                first, slash, _ = key.removeprefix(prefix).partition("/")
                names.add((prefix + first + slash, bool(slash)) if query.get("delimiter") else (key, False))
        start = int(query.get("continuation-token", 0))
        end = start + min(PAGE, int(query.get("max-keys", PAGE)))
        rows = [
            f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>"
            if is_folder
            else f"<Contents><Key>{escape(name)}</Key><Size>{len(self.server.objects[name])}</Size>"
            "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
            for name, is_folder in sorted(names)[start:end]
        ]
        more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{end}</NextContinuationToken>"
        page = f"<KeyCount>{len(rows)}</KeyCount>{''.join(rows)}{more * (end < len(names))}"
        self.send(200, f"<ListBucketResult>{page}</ListBucketResult>".encode())

    def read(self, key):
        if key and key not in self.server.objects:
            self.fail(404)
        elif "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.send(206, self.server.objects[key][first : last + 1])
        else:
            self.send(200, self.server.objects.get(key, b""))

    def write(self, key, query, body):
        objects, parts = self.server.objects, self.server.parts.setdefault(key, {})
        if self.command == "DELETE":
            objects.pop(key, None)
        elif "partNumber" in query:
            parts[int(query["partNumber"])] = body
        elif "uploadId" in query:
            objects[key] = b"".join(parts.pop(number) for number in sorted(parts))
        elif source := self.headers.get("x-amz-copy-source"):
            objects[key] = objects[unquote(source).lstrip("/").removeprefix("shop/")]
        elif self.command == "PUT":
            objects[key] = body
        root = "CompleteMultipartUploadResult" if "uploadId" in query else "Result"
        self.send(200, f"<{root}><UploadId>1</UploadId></{root}>".encode())

    def fail(self, status):
        self.send(status, f"<Error><Code>{CODES[status]}</Code></Error>".encode())

    def send(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        self.send_header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
        self.send_header("ETag", '"1"')
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def unchunked(stream):
    pieces = []
    while size := int(stream.readline().partition(b";")[0], 16):
        pieces.append(stream.read(size))
        stream.readline()
    while stream.readline().strip():
        pass
    return b"".join(pieces)
