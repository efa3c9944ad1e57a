"""What went wrong with a request. Libraries' own words are never passed on: they quote secrets."""

import contextlib
import logging
import re
import ssl
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

from graftd_protocol.errors import DiskError, Error, NotFoundError

for _library in ("botocore", "google", "httpx", "httpx2", "urllib3"):
    logging.getLogger(_library).setLevel(logging.CRITICAL + 1)


class FailureError(Exception):
    """`status` is as in HTTP. `passing` failures are worth another try, after `pause` seconds."""

    def __init__(
        self, reason: str, status: int = 0, passing: bool = False, pause: float | None = None
    ) -> None:
        super().__init__(reason)
        self.status = status
        self.passing = passing
        self.pause = pause


class RefusedError(DiskError):
    pass


def _stated_pause(headers: Mapping[str, str]) -> float | None:
    """The seconds until a rate limit ends. The Hub says `RateLimit: "resolvers";r=0;t=120`."""
    after = headers.get("Retry-After", "")
    if after.isdecimal():
        return float(after)
    if spent := re.findall(r"\br=0\s*;\s*t=([0-9]+)", headers.get("RateLimit", "")):
        return max(map(float, spent))
    with contextlib.suppress(ValueError):
        return parsedate_to_datetime(after).timestamp() - time.time()
    return None


def refusal(status: int, headers: Mapping[str, str] | None = None) -> FailureError:
    passing = status in (408, 429) or status >= 500
    pause = _stated_pause(headers) if headers and status in (429, 503) else None
    return FailureError(f"the server answered with status {status}", status, passing, pause)


def _bucket_refusal(status: int, code: str) -> FailureError:
    """S3 names the cause in one word, and gives status 400 to a token that has expired."""
    plain = refusal(status)
    reason = f"{plain} ({code})" if code.isalpha() else str(plain)
    return FailureError(reason, 401 if "Token" in code else status, plain.passing)


def as_failure(error: BaseException) -> FailureError:
    if isinstance(error, FailureError):
        return error
    response, kind, text = getattr(error, "response", None), type(error).__name__, str(error)
    if isinstance(response, dict):  # botocore's
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        return _bucket_refusal(status, response.get("Error", {}).get("Code") or "")
    if isinstance(error, FileNotFoundError):
        return refusal(404)
    if stated := re.search(r"status code: ([0-9]{3})", text):  # obstore's
        code = re.search(r"<Code>(\w+)<", text)
        return _bucket_refusal(int(stated[1]), code[1] if code else "")
    if isinstance(error, PermissionError):
        return refusal(403)
    if isinstance(status := getattr(response, "status_code", None), int) and status >= 400:
        return refusal(status, getattr(response, "headers", None))
    if isinstance(error, ssl.SSLCertVerificationError) or "SSL" in kind:
        return FailureError("its TLS certificate is not trusted; SSL_CERT_FILE names your own CA")
    if re.search("Credential|Token|Profile|Refresh|Unauthenticated", kind):
        return FailureError(f"the credentials could not be used ({kind})", 401)
    if isinstance(error, ValueError | NotImplementedError) or re.search("Validation|Config", kind):
        return FailureError(f"the URL, or a setting for it, is not valid ({kind})")
    return FailureError(f"the connection failed ({kind})", passing=True)


def explained(failure: FailureError, name: str, advice: str, tries: int = 0) -> Error:
    """Turn a failure into the user's error. `advice` is for a refusal."""
    if failure.status in (404, 410):
        hint = f"; if it is private, {advice}" if name.startswith("hf:") else ""
        if "NoSuchBucket" in str(failure):
            hint = ", since there is no such bucket"
        return NotFoundError(f"{name}: no such file or folder{hint}")
    if failure.status in (401, 403):
        return RefusedError(
            f"{name}: access was refused, as {failure}; {advice}. The daemon has the environment "
            "that it was started in, so `graftd daemon stop` after changing a variable"
        )
    if failure.pause is not None:
        return DiskError(f"{name}: {failure}, and asks to try again in {failure.pause:,.0f} s")
    retried = f", after {tries} tries; check the network and try again"
    return DiskError(f"{name}: {failure}{retried if failure.passing and tries else ''}")
