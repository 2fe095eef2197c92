"""Stands in for the Storage Control API, by which clients handle a hierarchical namespace.

It is gRPC over TLS, so the clients cannot be sent to a local server. This client keeps the folders
in `strict_gcs.py` instead, and fails as gcsfs's own tests expect of the real service.

Run as a module, it is `maxtext` with every gcsfs client, Orbax's too, on this stand-in.
"""

import asyncio
import json
import os
import runpy
import types
import urllib.error
import urllib.parse
import urllib.request

from gcsfs.extended_gcsfs import ExtendedGcsFileSystem
from google.api_core import exceptions
from google.cloud import storage_control_v2 as control

_ERRORS = {
    403: exceptions.PermissionDenied,
    404: exceptions.NotFound,
    409: exceptions.Conflict,
    412: exceptions.FailedPrecondition,
}


def _request(method, resource, folder, to=""):
    def quoted(name):
        return urllib.parse.quote(name.rstrip("/") + "/", "")

    path = f"/storage/v1/b/{resource.split('/')[3]}/folders"
    path += f"/{quoted(folder)}" * bool(folder) + f"/renameTo/folders/{quoted(to)}" * bool(to)
    request = urllib.request.Request(os.environ["STORAGE_EMULATOR_HOST"] + path, method=method)
    try:
        with urllib.request.urlopen(request) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        raise _ERRORS[error.code](json.load(error)["error"]["message"]) from None


def _folder_of(request):
    return request.name.partition("/folders/")[2].rstrip("/") + "/"


class ControlClient:
    async def get_storage_layout(self, name, **options):
        return control.StorageLayout(name=name, hierarchical_namespace={"enabled": True})

    async def get_folder(self, request, **options):
        if _folder_of(request) not in _request("GET", request.name, _folder_of(request))["items"]:
            raise exceptions.NotFound("The folder does not exist.")
        return control.Folder(name=request.name)

    async def list_folders(self, request, **options):
        async def pages():
            for name in _request("GET", request.parent, request.prefix)["items"]:
                yield control.Folder(name=f"{request.parent}/folders/{name}")

        return pages()

    async def create_folder(self, request, **options):
        _request("POST", request.parent, request.folder_id)

    async def delete_folder(self, request, **options):
        _request("DELETE", request.name, _folder_of(request))

    async def rename_folder(self, request, **options):
        _request("POST", request.name, _folder_of(request), request.destination_folder_id)
        return types.SimpleNamespace(
            operation=types.SimpleNamespace(name="rename", done=True, HasField=lambda _: False),
            done=lambda **_: asyncio.sleep(0, True),
            result=lambda **_: asyncio.sleep(0),
        )


def install(set_attribute=setattr):
    """Gives gcsfs's default client the stand-in, which it would not ask for over plain HTTP."""

    async def client(_):
        return ControlClient()

    set_attribute(ExtendedGcsFileSystem, "_get_control_plane_client", client)
    set_attribute(ExtendedGcsFileSystem, "_serves_control_api", lambda _: True)


if __name__ == "__main__":
    install()
    runpy.run_module("maxtext", run_name="__main__")
