"""Lets Orbax read and write checkpoints on s3://, which it cannot do by itself.

Orbax moves its small files with etils.epath and its arrays with TensorStore. Both know S3, but:

- Orbax builds TensorStore specs only for gs:// and local paths, and has no hook for others. So one
  private function of it is wrapped. The wrapper changes nothing for any other path.
- epath's client caches listings, and would miss what TensorStore and other hosts have written.
- Outside gs://, Orbax commits a checkpoint by renaming its folder, which S3 cannot do atomically.

Every host then reads and writes its own shards directly, and the files are those of a gs:// save.
"""

import functools
import os
import re
from typing import Any

from maxtext.errors import UserError
from maxtext.io import buckets

_PREFIX = buckets.S3.prefix
# Orbax asks Google about the bucket of a gs:// path, so its specs are built for a local path that
# starts with this, and then rewritten.
_PLACEHOLDER = "/maxtext-s3-placeholder/"
_DATA_FILE_BYTES = 400 * 2**20  # What Orbax chooses for gs://.
_AWS_ENDPOINT = re.compile(r"https://s3([.-][\w-]+)?\.amazonaws\.com")
_WAY_ROUND = "keep checkpoints in a local folder or on gs://, or set enable_checkpointing=False"


def enable(path: str) -> None:
    """Prepares Orbax for the checkpoints under `path`. Does nothing unless that is on s3://.

    Raises UserError if this release of Orbax cannot be adapted, or TensorStore cannot read there.
    """
    if not path.startswith(_PREFIX):
        return
    import tensorstore

    buckets.S3.is_folder(path)  # A missing extra or missing credentials get their usual message.
    _adapt_orbax()
    try:
        # TensorStore finds credentials by itself, and knows fewer sources of them than botocore.
        store = tensorstore.KvStore.open(_s3_spec(path.removeprefix(_PREFIX) + "/")).result()
        store.read("_METADATA").result()
    except ValueError as error:
        raise UserError(
            f"TensorStore, which moves a checkpoint's arrays, cannot read {path} "
            f"({str(error)[:200]}); give it credentials in AWS_ACCESS_KEY_ID and "
            f"AWS_SECRET_ACCESS_KEY, or {_WAY_ROUND}"
        ) from None


def manager_options(path: str) -> dict[str, Any]:
    """Returns the `CheckpointManagerOptions` that saving under `path` needs; none outside s3://."""
    if not path.startswith(_PREFIX):
        return {}
    import orbax.checkpoint as ocp

    # Writes in place and then adds commit_success.txt, as on gs://.
    return {"temporary_path_class": ocp.path.atomicity.CommitFileTemporaryPath}


@functools.cache
def _adapt_orbax() -> None:
    try:
        from etils.epath import backend
        from orbax.checkpoint._src.serialization import tensorstore_utils

        build_spec = tensorstore_utils.build_kvstore_tspec
        epath_client = backend.fsspec_backend.fs(_PREFIX)
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"checkpoints on s3:// do not work with this release of Orbax or etils ({error}); "
            f"install those of third_party/requirements.lock, or {_WAY_ROUND}"
        ) from None

    @functools.wraps(build_spec)
    def build_spec_with_s3(directory: str, *arguments: Any, **options: Any) -> Any:
        if not str(directory).startswith(_PREFIX):
            return build_spec(directory, *arguments, **options)
        placeholder = _PLACEHOLDER + str(directory).removeprefix(_PREFIX)
        return _on_s3(build_spec(placeholder, *arguments, **options))

    tensorstore_utils.build_kvstore_tspec = build_spec_with_s3
    epath_client.dircache.use_listings_cache = False
    epath_client.invalidate_cache()


def _on_s3(spec: dict[str, Any]) -> dict[str, Any]:
    """Returns the S3 form of a key-value store spec that Orbax built for the placeholder."""
    if spec["driver"] == "file" and spec["path"].startswith(_PLACEHOLDER):
        return _s3_spec(spec["path"].removeprefix(_PLACEHOLDER))
    if spec["driver"] == "ocdbt":
        # A local OCDBT store has a second spec for its manifest, which differs only in locking.
        result = {key: value for key, value in spec.items() if key != "manifest"}
        result["base"] = _on_s3(spec["base"])
        if "target_data_file_size" in result:  # Each file is uploaded in one request.
            result["target_data_file_size"] = _DATA_FILE_BYTES
        if _PLACEHOLDER not in str(result):
            # As Orbax does for gs://: neighbouring reads become one request.
            return result | {
                "experimental_read_coalescing_threshold_bytes": 10**6,
                "experimental_read_coalescing_interval": "1ms",
            }
    raise UserError(
        f"checkpoints on s3:// do not work with this release of Orbax, which asks for an unknown "
        f"{spec['driver']} store; install that of third_party/requirements.lock, or {_WAY_ROUND}"
    )


def _s3_spec(location: str) -> dict[str, Any]:
    """Returns TensorStore's spec for BUCKET/KEY, on the server that s3fs is set up to use."""
    bucket, _, key = location.partition("/")
    spec: dict[str, Any] = {"driver": "s3", "bucket": bucket, "path": key}
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        # The default would choose these too, but logs errors at every save if ~/.aws is missing.
        spec["aws_credentials"] = {"type": "environment"}
    settings = buckets.S3.client.s3.meta
    # On AWS itself, TensorStore looks up the bucket's own region.
    if not _AWS_ENDPOINT.fullmatch(settings.endpoint_url):
        spec["endpoint"] = settings.endpoint_url.rstrip("/")
        is_unset = settings.region_name in (None, "aws-global")
        spec["aws_region"] = "us-east-1" if is_unset else settings.region_name
    return spec
