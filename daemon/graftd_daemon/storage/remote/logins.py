"""The endpoint and credentials of a bucket, found as the store's own tools find them.

Each process finds its own, so none travels with a piece of work.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import botocore.session
import fsspec.config
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import ClientError
from obstore.store import GCSStore, S3Store

from graftd_daemon.storage.remote.store import STALL_SECONDS
from graftd_daemon.storage.remote.waits import AT_ONCE
from graftd_daemon.storage.sources import stamp_at

_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"
_FILES = {
    "AWS_CONFIG_FILE": "~/.aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "GOOGLE_APPLICATION_CREDENTIALS": "~/.config/gcloud/application_default_credentials.json",
}
_CLIENT = Config(
    connect_timeout=STALL_SECONDS,
    read_timeout=4 * STALL_SECONDS,  # a server is silent while it copies
    retries={"mode": "standard", "total_max_attempts": 4},
    max_pool_connections=2 * AT_ONCE,
    request_checksum_calculation="when_required",  # every body has an MD5, which all stores check
    response_checksum_validation="when_required",
)


class Login(NamedTuple):
    reader: S3Store | GCSStore  # for ranges, at a third of botocore's cost
    client: Any  # botocore's, for everything else


def settings_version() -> object:
    """Something that changes when the user logs in again, or edits a profile."""
    return [stamp_at(os.path.expanduser(os.environ.get(n) or path)) for n, path in _FILES.items()]


def _soon() -> datetime:
    """When credentials are said to expire. obstore asks again five minutes before that."""
    return datetime.now(UTC) + timedelta(minutes=6)


def _reader_options(provider: Callable[[], Any] | None, **client: Any) -> dict[str, Any]:
    stall = timedelta(seconds=STALL_SECONDS)
    client |= {"allow_http": True, "connect_timeout": stall, "read_timeout": stall, "timeout": "1h"}
    return {
        "client_options": client,
        "retry_config": {"max_retries": 0},  # `files` tries again, as for any server
        "credential_provider": provider,
        "skip_signature": provider is None,
    }


def _region_of(client: Any, bucket: str) -> str:
    """Ask for a bucket's region, which even a refusal states. obstore follows no redirect to it."""
    try:
        answer = client.head_bucket(Bucket=bucket)
    except ClientError as error:
        answer = error.response
    headers = answer.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    return str(headers.get("x-amz-bucket-region") or client.meta.region_name)


def s3(bucket: str) -> Login:
    stated = fsspec.config.conf.get("s3", {})
    stated = stated | stated.get("client_kwargs", {})
    session = botocore.session.Session(profile=stated.get("profile"))
    if stated.get("key"):
        session.set_credentials(stated["key"], stated.get("secret"), stated.get("token"))
    is_anonymous = str(stated.get("anon")).lower() in ("true", "1")
    credentials = None if is_anonymous else session.get_credentials()
    signing = Config(
        signature_version="s3v4" if credentials else UNSIGNED, s3={"payload_signing_enabled": False}
    )

    def client_in(region: str | None) -> Any:
        endpoint = stated.get("endpoint_url")
        return session.create_client(
            "s3", region, endpoint_url=endpoint, config=_CLIENT.merge(signing)
        )

    def keys() -> dict[str, Any]:
        key, secret, token, *_ = credentials.get_frozen_credentials()  # type: ignore[union-attr]
        found = {"access_key_id": key, "secret_access_key": secret, "token": token}
        return found | {"expires_at": _soon()}

    client = client_in(stated.get("region_name"))
    if (region := _region_of(client, bucket)) != client.meta.region_name:
        client = client_in(region)
    endpoint = client.meta.endpoint_url.rstrip("/")
    is_virtual = client.meta.config.s3.get("addressing_style") == "virtual"
    authority = session.get_config_variable("ca_bundle")
    trust = {"root_certificate": Path(authority).read_bytes()} if authority else {}
    reader = S3Store(
        bucket,
        region="us-east-1" if region == "aws-global" else region,
        endpoint=endpoint.replace("://", f"://{bucket}.") if is_virtual else endpoint,
        virtual_hosted_style_request=is_virtual,
        **_reader_options(keys if credentials else None, **trust),
    )
    return Login(reader, client)


def _google_tokens(stated: object) -> Callable[[], str] | None:
    """A source of fresh access tokens, or None for a user who is not logged in."""
    import google.auth
    from google.auth.exceptions import DefaultCredentialsError
    from google.auth.transport.requests import Request

    auth: Any = google.auth
    if stated == "anon":
        return None
    credentials, lock = None, threading.Lock()
    if isinstance(stated, str) and os.path.isfile(stated):
        credentials = auth.load_credentials_from_file(stated, [_SCOPE])[0]
    elif os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        credentials = auth.default([_SCOPE])[0]
    else:
        with contextlib.suppress(DefaultCredentialsError):
            credentials = auth.default([_SCOPE])[0]
    if credentials is None:
        return None

    def token() -> str:
        with lock:
            if not credentials.valid:
                credentials.refresh(Request())
            return str(credentials.token)

    token()  # so that a failure is named here, and not inside obstore
    return token


def gcs(bucket: str) -> Login:
    """Google's XML API is S3's with other names for its headers, so botocore speaks it."""
    stated = fsspec.config.conf.get("gcs", {}) | fsspec.config.conf.get("gs", {})
    host = stated.get("endpoint_url") or os.environ.get("STORAGE_EMULATOR_HOST")
    endpoint = (host or "storage.googleapis.com").rstrip("/")
    endpoint = endpoint if "://" in endpoint else f"https://{endpoint}"
    token = _google_tokens(stated.get("token"))

    def translate(request: Any, **_: object) -> None:
        headers = request.headers
        for name in [name for name in headers if name.lower().startswith("x-amz-")]:
            headers["x-goog-" + name[len("x-amz-") :]] = headers.pop(name)
        if "If-None-Match" in headers:
            del headers["If-None-Match"]
            headers["x-goog-if-generation-match"] = "0"
        for usual, own in (("If-Match", ""), ("x-goog-copy-source-if-match", "copy-source-")):
            if usual in headers:
                headers[f"x-goog-{own}if-generation-match"] = headers.pop(usual)
        if token:
            headers["Authorization"] = f"Bearer {token()}"

    # The user's AWS profile has no say here, and may not even exist.
    session = botocore.session.Session({"profile": (None, None, None, None)})
    config = _CLIENT.merge(Config(signature_version=UNSIGNED, s3={"addressing_style": "path"}))
    client = session.create_client("s3", "auto", endpoint_url=endpoint, config=config)
    client.meta.events.register("before-send.s3", translate)
    provider = (lambda: {"token": token(), "expires_at": _soon()}) if token else None
    return Login(GCSStore(bucket, base_url=endpoint, **_reader_options(provider)), client)
