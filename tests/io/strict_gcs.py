"""A server of Google Cloud Storage's JSON API, with the limits that gcp-storage-emulator lacks.

It delays requests, lists 1,000 names a page, honours preconditions, and answers 429 to a second
write to a name within a second. A bucket may have a hierarchical namespace, or restricted rights.
Every request is logged, with the number that were open at once.

A URL may start with /as/NAME, to tell the clients apart in that log.
"""

import asyncio
import base64
import bisect
import dataclasses
import itertools
import json
import re
import sys
import threading
import time
import urllib.parse

import google_crc32c
from aiohttp import web

_PAGE = 1000
_ROUTE = re.compile(
    r"(?:/as/(?P<client>[^/]+))?(?:/download|/upload)?/storage/v1/b/(?P<bucket>[^/]+)"
    r"(?:/(?P<kind>o|folders|rules|log)(?:/(?P<name>[^/]+)(?:/(?P<verb>\w+)/.*?(?P<to>[^/]+))?)?)?"
)
_generations = itertools.count(10**15)


class Refused(Exception):
    """Its arguments are the status and the message."""


@dataclasses.dataclass
class Rules:
    delay: float = 0  # Seconds for each request.
    hierarchical: bool = False  # Folders are resources of their own, which outlast their objects.
    prefix: str = ""  # The credentials are good only for names that start with it.
    forbidden: tuple[str, ...] = ()  # The HTTP methods that they are not good for.
    write_seconds: float = 1  # Between two writes to a name.
    write_status: int = 0  # If set, the answer to every upload.


class Bucket:
    def __init__(self, name):
        self.name, self.rules, self.folders = name, Rules(), set()
        self.objects = {}  # The content and the generation, by name.
        self.log, self.open, self.most_open = [], 0, 0
        self._written, self._sorted, self._uploads = {}, None, {}

    def put(self, name, content):
        self._sorted = self._sorted if name in self.objects else None
        self.objects[name] = content, next(_generations)
        if self.rules.hierarchical:
            self.folders.update(name[: slash.end()] for slash in re.finditer("/", name))
        return self._resource(name)

    def pop(self, name):
        self._sorted = None
        return self.objects.pop(name)[0]

    def answer(self, request, body, route, name, to):
        query, method, kind, verb = request.query, request.method, route["kind"], route["verb"]
        if method in self.rules.forbidden or not name.startswith(self.rules.prefix):
            raise Refused(403, f"Permission denied on {self.name}/{name}")
        if kind == "folders":
            return self._folder(method, name, to)
        if not kind:
            return {"kind": "storage#bucket", "name": self.name}
        if "uploadType" in query:
            return self._upload(request, body, name)
        if not route["name"]:
            return self._list(query)
        self._require_generation(name, query)
        if name not in self.objects:
            raise Refused(404, f"No such object: {self.name}/{name}")
        if method == "DELETE":
            self.pop(name)
            return web.Response(status=204)
        if verb == "moveTo":
            return self.put(to, self.pop(name))
        if verb == "rewriteTo":
            return {"done": True, "resource": self.put(to, self.objects[name][0])}
        return (
            self._download(request, name) if query.get("alt") == "media" else self._resource(name)
        )

    def _resource(self, name):
        """It has all of the real service's fields, as they decide the cost of a long listing."""
        content, generation = self.objects[name]
        path, when = f"b/{self.name}/o/{name}", "2025-01-01T00:00:00.000Z"
        return {
            **{"kind": "storage#object", "name": name, "bucket": self.name, "etag": "CAE="},
            **{"id": f"{self.name}/{name}/{generation}", "size": str(len(content))},
            **{"generation": str(generation), "metageneration": "1", "storageClass": "STANDARD"},
            **{"timeCreated": when, "updated": when, "contentType": "application/octet-stream"},
            **{"selfLink": f"/storage/v1/{path}", "mediaLink": f"/download/storage/v1/{path}"},
        }

    def _require_generation(self, name, query):
        generation = str(self.objects[name][1]) if name in self.objects else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            raise Refused(412, "At least one of the pre-conditions you specified did not hold.")
        if query.get("ifGenerationNotMatch") == generation != "0":
            raise Refused(304, "")

    def _download(self, request, name):
        content, generation = self.objects[name]
        headers = {"x-goog-generation": str(generation)}
        if "Range" not in request.headers:
            return web.Response(body=content, headers=headers)
        start, stop, _ = request.http_range.indices(len(content))
        if start >= len(content) > 0:
            raise Refused(416, "The requested range cannot be satisfied.")
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
        return web.Response(body=content[start:stop], headers=headers, status=206)

    def _upload(self, request, body, name):
        query = request.query
        if "upload_id" in query:
            self._uploads[query["upload_id"]] += body
            body = bytes(self._uploads[query["upload_id"]])
            if request.headers.get("Content-Range", "").rpartition("/")[2] != str(len(body)):
                return web.Response(status=308, headers={"Range": f"bytes=0-{len(body) - 1}"})
        elif query["uploadType"] == "resumable":
            self._uploads[upload := str(next(_generations))] = bytearray()
            location = request.url.update_query(upload_id=upload, name=name)
            return web.Response(headers={"Location": str(location)})
        elif query["uploadType"] == "multipart":
            body = _multipart(request, body)[1]
        is_early = time.monotonic() < self._written.get(name, -1e9) + self.rules.write_seconds
        if self.rules.write_status or is_early:
            self._uploads[query.get("upload_id")] = bytearray()
            raise Refused(
                self.rules.write_status or 429,
                f"The object {self.name}/{name} exceeded the rate limit for object mutation "
                "operations (create, update, and delete).",
            )
        self._require_generation(name, query)
        self._written[name] = time.monotonic()
        checksum = base64.b64encode(google_crc32c.value(body).to_bytes(4, "big")).decode()
        return self.put(name, body) | {"crc32c": checksum}

    def _list(self, query):
        prefix, size = query.get("prefix", ""), min(_PAGE, int(query.get("maxResults", _PAGE)))
        names = self._sorted = self._sorted or sorted(self.objects)
        if query.get("includeFoldersAsPrefixes") == "true":
            names = sorted({*names, *self.folders} - ({prefix} - self.objects.keys()))
        at = bisect.bisect_left(names, max(prefix, query.get("pageToken", "")))
        page = {"kind": "storage#objects", "items": [], "prefixes": []}
        while at < len(names) and names[at].startswith(prefix):
            if len(page["items"]) + len(page["prefixes"]) == size:
                return page | {"nextPageToken": names[at]}
            slash = names[at].find("/", len(prefix)) if query.get("delimiter") else -1
            if slash < 0:
                page["items"].append(self._resource(names[at]))
                at += 1
            else:
                page["prefixes"].append(names[at][: slash + 1])
                at = bisect.bisect_left(names, names[at][:slash] + "0")  # It follows "/".
        return page

    def _folder(self, method, name, to):
        inside = [path for path in (*self.objects, *self.folders) if path.startswith(name)]
        if method == "GET":
            return {"items": sorted(self.folders.intersection(inside))}
        if method == "POST" and not to:
            self.folders.update(name[: slash.end()] for slash in re.finditer("/", name))
            return {}
        if name not in self.folders:
            raise Refused(404, "The folder does not exist.")
        if method == "DELETE":
            if inside != [name]:
                raise Refused(412, "The folder you tried to delete is not empty.")
            self.folders.remove(name)
            return {}
        parent = to[: to.rfind("/", 0, -1) + 1]
        if parent and parent not in self.folders:
            raise Refused(412, "The parent folder does not exist.")
        if to in self.folders:
            raise Refused(409, "The destination folder exists.")
        for path in self.objects.keys() & inside:
            self.put(to + path.removeprefix(name), self.pop(path))
        moved = self.folders.intersection(inside)
        self.folders = self.folders - moved | {to + path.removeprefix(name) for path in moved}
        return {}


def _multipart(request, body):
    """Returns the name and the content of a multipart upload."""
    boundary = re.search(r'boundary="?([^";]+)', request.headers["Content-Type"])[1].encode()
    parts = re.split(rb"\n--" + re.escape(boundary), b"\n" + body)[1:3]
    metadata, content = (part.partition(b"\n\n")[2] for part in parts)
    return json.loads(metadata)["name"], content


def _name(request, body, route):
    """Returns the object's or the folder's name, or a listing's prefix."""
    query = request.query
    if route["name"]:
        return urllib.parse.unquote(route["name"])
    if query.get("uploadType") == "multipart":
        return _multipart(request, body)[0]
    if "uploadType" in query:
        return query.get("name") or json.loads(body)["name"]
    return query.get("prefix", "")


class Service:
    def __init__(self):
        self.buckets, self.is_listening = {}, threading.Event()

    async def handle(self, request):
        body = await request.content.read() if request.can_read_body else b""
        route = _ROUTE.fullmatch(request.rel_url.raw_path)
        if route and route["kind"] == "rules":
            bucket = self.buckets.setdefault(route["bucket"], Bucket(route["bucket"]))
            bucket.rules = dataclasses.replace(bucket.rules, **json.loads(body))
            return web.Response()
        if not (bucket := self.buckets.get(route and route["bucket"])):
            return _refusal(404, "The specified bucket does not exist.")
        if route["kind"] == "log":
            answer = {"requests": bucket.log, "most_open": bucket.most_open}
            bucket.log, bucket.most_open = [], 0
            return web.json_response(answer)
        bucket.open += 1
        bucket.most_open = max(bucket.most_open, bucket.open)
        try:
            await asyncio.sleep(bucket.rules.delay)
        finally:
            bucket.open -= 1
        name, to = _name(request, body, route), urllib.parse.unquote(route["to"] or "")
        try:
            response = bucket.answer(request, body, route, name, to)
        except Refused as refused:
            response = _refusal(*refused.args)
        response = web.json_response(response) if isinstance(response, dict) else response
        size = len(response.body or b"")
        entry = route["client"], request.method, name, response.status, size, time.monotonic()
        bucket.log.append(entry)
        return response

    def serve(self, port):
        """Answers on loopback until the process is ended."""

        async def run():
            protocol = web.Server(self.handle, access_log=None)
            loop = asyncio.get_running_loop()
            server = await loop.create_server(protocol, "127.0.0.1", port, backlog=2048)
            self.is_listening.set()
            await server.serve_forever()

        asyncio.run(run())


def _refusal(status, message):
    if status == 304:
        return web.Response(status=304)
    return web.json_response({"error": {"code": status, "message": message}}, status=status)


if __name__ == "__main__":
    Service().serve(int(sys.argv[1]))
