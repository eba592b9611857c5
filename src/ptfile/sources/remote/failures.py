"""What can go wrong on a network, said plainly, and the retries for what may pass."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from ptfile.errors import Error, UsageError
from ptfile.sources.locations import display_name, without_secrets
from ptfile.sources.remote.waits import asked_wait, begin_pause, sit_out_pause
from ptfile.text import printable, shorten
from ptfile.wording import option

ATTEMPTS, FIRST_DELAY, LONGEST_WAIT = 5, 0.2, 600.0
MOST_IDLE_WAITS = 20  # asked for in a row, while no other request gets through either
_SECRET = re.compile(
    r"(?i)\b((?:Bearer|Basic) +(?!authenti|authoriz|credential)"
    r"|(?:signature|token|credential|sig|key)=)[\w%/+.~=-]{8,}|\bhf_\w{16,}"
)
_last_success = 0.0
T = TypeVar("T")


class RemoteError(Error, OSError):
    """The fault is the network's or the server's, and says nothing about the checkpoint."""


class RemoteNotFoundError(RemoteError, FileNotFoundError):
    pass


class RemotePermissionError(RemoteError, PermissionError):
    pass


class Transient(Exception):
    def __init__(self, what: str, wait: float = 0.0) -> None:
        super().__init__(what)
        self.wait = wait


def read_only(url: str) -> UsageError:
    problem = "a web server cannot be written to; use an object store"
    return UsageError(problem, file=display_name(url))


def for_reply(status: int, headers: Mapping[str, str], reason: str = "") -> Exception:
    """`reason` is in the store's own words. The headers' names are in lower case."""
    said = [headers.get("x-error-code", ""), reason or headers.get("x-error-message", "")]
    reason = cleaned(": ".join(filter(None, said)))
    because = f": {reason}" if reason else ""
    wait = asked_wait(status, headers)
    # GitHub says 403 of a quota that is used up, and S3 says 400 of a slow request.
    is_passing = (status == 403 and wait > 0) or reason.startswith("RequestTimeout")
    if status in (408, 425, 429) or status >= 500 or is_passing:
        return Transient(f"HTTP {status}{because}", wait)
    if status in (404, 410):
        return RemoteNotFoundError(f"not found (HTTP {status}{because}); check the address")
    if status in (401, 403):
        what = "unauthorized" if status == 401 else "forbidden"
        advice = f"pass credentials in {option('storage_options')}"
        if reason.startswith("InvalidObjectState"):
            advice = "restore the object from its archive first"
        elif reason.startswith(("RepoNotFound", "GatedRepo")):
            advice = f"check the name, or {advice}: a token that has access to the repository"
        else:
            advice += ", or renew the link if it is a signed one"
        return RemotePermissionError(f"access denied (HTTP {status}, {what}{because}); {advice}")
    return RemoteError(f"the server answered HTTP {status}{because}")


def cleaned(text: str) -> str:
    """A server's or a library's words, fit to show."""
    text = _SECRET.sub(r"\1...", without_secrets(text[:4096]))
    return shorten(printable(" ".join(text.split())), 300)


def classify(error: Exception) -> Exception:
    """Ours for a back end's exception. Its text can hold a signed URL, so it is cleaned."""
    if isinstance(error, Error | Transient):
        return error
    # s3fs and the hub raise a plain OSError from the exception that has the server's reply.
    if refusal := _refusal(error) or _refusal(error.__cause__):
        return refusal
    if isinstance(error, FileNotFoundError):
        return for_reply(404, {})
    kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
    if "OfflineModeIsEnabled" in kinds:  # the hub's client, inside a chain
        return RemoteError("the hub is not asked while HF_HUB_OFFLINE is set", advice="unset it")
    if isinstance(error, PermissionError) or "Credentials" in kinds:
        return for_reply(403, {}, str(error))
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # gcsfs
        return for_reply(403, {}, str(error).partition("\n")[2])
    # aiohttp quotes the request line in some of its messages, so only the class is named.
    passing = ("Timeout", "Connect", "Payload", "Incomplete", "Stream", "ClientResponseError")
    if any(word in kinds for word in passing) and "SSL" not in kinds:
        return Transient("a time-out" if "Timeout" in kinds else type(error).__name__)
    detail = "" if "Client" in kinds and "SSL" not in kinds else f": {cleaned(str(error))}"
    return RemoteError(shorten(type(error).__name__ + detail, 300))


def _refusal(error: BaseException | None) -> Exception | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        metadata, said = response.get("ResponseMetadata", {}), response.get("Error", {})
        status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders", {})
        reason = ": ".join(str(said[part]) for part in ("Code", "Message") if said.get(part))
    elif response is not None:  # the hub's client
        status, headers = getattr(response, "status_code", 0), getattr(response, "headers", {})
        reason = getattr(error, "server_message", None) or ""
    else:  # gcsfs, and aiohttp under another file system
        fields = getattr(error, "__dict__", {})
        status, headers = fields.get("code") or fields.get("status"), fields.get("headers") or {}
        reason = str(fields.get("message", "")) if "code" in fields else ""
        if "request_info" in fields and status == 400:
            return None  # aiohttp's word for a reply that it could not parse
    if not isinstance(status, int) or status < 400:
        return None
    return for_reply(status, {name.lower(): value for name, value in headers.items()}, reason)


def retrying(request: Callable[[], T], url: str, attempts: int = ATTEMPTS) -> T:
    """A wait that the server asks for uses up no attempt, unless there is only one."""
    global _last_success
    waited, failed, idle_waits, seen = 0.0, 0, 0, _last_success
    while True:
        sit_out_pause(url)
        try:
            result = request()
        except Exception as error:
            failure = classify(error)
        else:
            _last_success = time.monotonic()
            return result
        # Raised out here, so that the original, with its URL, is not attached as the context.
        if isinstance(failure, Error):
            raise failure._at(file=display_name(url))
        wait = failure.wait if isinstance(failure, Transient) else 0
        if wait and attempts > 1:
            idle_waits, seen = idle_waits + 1 if seen == _last_success else 0, _last_success
        else:
            failed += 1
        if failed == attempts or idle_waits == MOST_IDLE_WAITS:
            break
        if not wait:
            time.sleep(FIRST_DELAY * 2 ** (failed - 1))
            continue
        waited += wait
        if waited > LONGEST_WAIT:
            raise RemoteError(
                f"the server asks for a wait of {math.ceil(waited)} s in all ({failure}), "
                f"which is over {LONGEST_WAIT / 60:g} minutes; try again later",
                file=display_name(url),
            )
        begin_pause(url, wait, str(failure))
    tries = f" after {failed + idle_waits} attempts" if attempts > 1 else ""
    raise RemoteError(f"the request failed{tries}: {failure}", file=display_name(url))
