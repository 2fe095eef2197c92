"""Storage servers on loopback, which tests inspect over plain HTTP and not with the product."""

import collections
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from xml.etree import ElementTree


class Server:
    """A server, and the environment variables that send every client to it and nowhere else."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def request(self, path, data=None, method=None, content_type="application/octet-stream"):
        headers = self.headers | {"Content-Type": content_type}
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        with urllib.request.urlopen(request) as response:
            return response.read()

    @contextlib.contextmanager
    def running(self):
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        command = [sys.executable, "-m", *self.command]
        with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}) as process:
            try:
                while not self._is_listening():
                    assert process.poll() is None, "the server did not start"
                    time.sleep(0.05)
                yield self
            finally:
                process.kill()

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Gcs(Server):
    scheme = "gs"

    def __init__(self):
        super().__init__()
        self.headers = {}
        address = "--host", "127.0.0.1", "--port", str(self.port)
        self.command = "tests.io.gcs_emulator", "start", "-q", "--in-memory", *address
        self.variables = {
            "STORAGE_EMULATOR_HOST": self.url,
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            # These keep every client from looking for credentials or a metadata server.
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
            "FSSPEC_GCS": '{"token": "anon"}',
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "1",
            **{f"GCE_METADATA_{name}": f"127.0.0.1:{self.port}" for name in ("ROOT", "HOST", "IP")},
        }

    def make_bucket(self, bucket):
        body = json.dumps({"name": bucket}).encode()
        self.request("/storage/v1/b?project=test", body, content_type="application/json")

    def names(self, bucket):
        listing = json.loads(self.request(f"/storage/v1/b/{bucket}/o"))
        return [item["name"] for item in listing["items"]]

    def version(self, bucket, name):
        found = self.request(f"/storage/v1/b/{bucket}/o/{urllib.parse.quote(name, '')}")
        return str(json.loads(found)["generation"])

    def get(self, bucket, name):
        name = urllib.parse.quote(name, "")
        return self.request(f"/download/storage/v1/b/{bucket}/o/{name}?alt=media")

    def put(self, bucket, name, content):
        name = urllib.parse.quote(name, "")
        self.request(f"/upload/storage/v1/b/{bucket}/o?uploadType=media&name={name}", content)


class StrictGcs(Gcs):
    """See `strict_gcs.py`."""

    def __init__(self):
        super().__init__()
        self.command = "tests.io.strict_gcs", str(self.port)

    def variables_of(self, client):
        """Returns the variables of a process whose requests the log is to show under that name."""
        names = "STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"
        return dict.fromkeys(names, f"{self.url}/as/{client}")

    def make_bucket(self, bucket, **rules):
        self.request(f"/storage/v1/b/{bucket}/rules", json.dumps(rules).encode())


class S3(Server):
    scheme = "s3"
    SECRET = "dummy-secret-of-the-tests"

    def __init__(self):
        super().__init__()
        # moto checks no signature, but keeps private objects from requests that have none.
        scope = "dummy/20200101/us-east-1/s3/aws4_request"
        self.headers = {"Authorization": f"AWS4-HMAC-SHA256 Credential={scope}, Signature=0"}
        self.command = "tests.io.s3_server", str(self.port)
        self.variables = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ENDPOINT_URL_S3": self.url,
            # These keep every client from looking for credentials or a metadata server.
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": self.SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def make_bucket(self, bucket):
        self.request(f"/{bucket}", b"", "PUT")

    def names(self, bucket):
        return list(self._etags(bucket))

    def version(self, bucket, name):
        return self._etags(bucket)[name]

    def get(self, bucket, name):
        return self.request(f"/{bucket}/{urllib.parse.quote(name)}")

    def put(self, bucket, name, content):
        self.request(f"/{bucket}/{urllib.parse.quote(name)}", content, "PUT")

    def _etags(self, bucket):
        listing = ElementTree.fromstring(self.request(f"/{bucket}?list-type=2"))
        assert listing.findtext("{*}IsTruncated") == "false"
        return {o.findtext("{*}Key"): o.findtext("{*}ETag") for o in listing.findall("{*}Contents")}


SERVERS = {"gs": Gcs, "s3": S3}


class Bucket:
    """A new, empty bucket."""

    def __init__(self, server):
        self.server, self.name = server, f"bucket-{time.monotonic_ns()}"
        self.root = f"{server.scheme}://{self.name}"
        server.make_bucket(self.name)

    def names(self):
        return sorted(self.server.names(self.name))

    def version(self, name):
        return self.server.version(self.name, name)

    def get(self, name):
        return self.server.get(self.name, name)

    def put(self, name, content):
        self.server.put(self.name, name, content)

    def upload(self, folder):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(str(path.relative_to(folder)), path.read_bytes())


Request = collections.namedtuple("Request", "client method name status size time")


class StrictBucket(Bucket):
    """A new, empty bucket of a `StrictGcs`."""

    def set_rules(self, **rules):
        """Changes fields of `strict_gcs.Rules`."""
        self.server.make_bucket(self.name, **rules)

    def log(self):
        """Returns the requests since the last call, and the most that were open at once."""
        log = json.loads(self.server.request(f"/storage/v1/b/{self.name}/log"))
        return [Request(*entry) for entry in log["requests"]], log["most_open"]

    def folders(self):
        return json.loads(self.server.request(f"/storage/v1/b/{self.name}/folders"))["items"]

    def delete(self, name):
        name = urllib.parse.quote(name, "")
        self.server.request(f"/storage/v1/b/{self.name}/o/{name}", method="DELETE")
