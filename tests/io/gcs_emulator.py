"""Runs gcp-storage-emulator, with the gaps closed that real clients fall into."""

import http.server
import os
import runpy
import threading

from gcp_storage_emulator.handlers import objects

_download = objects.download


def download(request, response, storage, *args, **kwargs):
    """The real service names the generation, and TensorStore needs it to read an object again."""
    _download(request, response, storage, *args, **kwargs)
    if response.status < 300:
        found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = found["generation"]


MOVE = (
    r"/storage/v1/b/(?P<bucket_name>(?P<dest_bucket_name>[^/]+))"
    r"/o/(?P<object_id>.+)/moveTo/o/(?P<dest_object_id>.+)"
)


def move(request, response, storage):
    """Without it, gcsfs tries again for half a minute before it copies."""
    objects.copy(request, response, storage)
    if response.status < 300:
        storage.delete_file(request.params["bucket_name"], request.params["object_id"])


class Server(http.server.ThreadingHTTPServer):
    """With one thread, a connection that a client opens and leaves idle stalls all the others."""

    request_queue_size = 512


def one_at_a_time(handle, lock):
    def locked(*arguments):
        with lock:
            return handle(*arguments)

    return locked


if __name__ == "__main__":
    objects.download, http.server.HTTPServer = download, Server
    from gcp_storage_emulator import server  # Its routes must see the new `download`.

    server.HANDLERS = (MOVE, {"POST": move}), *server.HANDLERS
    server.Router.handle = one_at_a_time(server.Router.handle, threading.Lock())
    for stream in 1, 2:  # Nobody reads them, and a full pipe would stop the server.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    runpy.run_module("gcp_storage_emulator", run_name="__main__")
