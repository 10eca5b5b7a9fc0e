"""The boto3 client, its retries, and whose fault it is once they have run out."""

import io
from functools import partial
from typing import Any

import boto3
import botocore.session
from boto3.exceptions import Boto3Error, RetriesExceededError, S3UploadFailedError
from botocore import exceptions
from botocore.config import Config
from botocore.retries import standard

from prectr.pipeline.errors import Interruption, StorageError, UserError

ERRORS = (exceptions.ClientError, exceptions.BotoCoreError, Boto3Error)
ATTEMPTS = 10
"""With boto3's 3 attempts, a store that throttles a fifth of the requests fails one in 125."""
_CONNECTIONS = 64
_BROKEN = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    RetriesExceededError,
)
_BUSY_CODES = ("SlowDown", "Throttl", "RequestLimitExceeded", "RequestTimeout", "TooManyRequests")


def new_client() -> Any:
    session = botocore.session.get_session()
    attempts = session.get_config_variable("max_attempts") or ATTEMPTS
    config = Config(
        retries={"mode": "standard", "total_max_attempts": attempts},
        max_pool_connections=_CONNECTIONS,
    )
    client = boto3.Session(botocore_session=session).client("s3", config=config)
    client.meta.events.register_first("needs-retry.s3", _fail_if_cut)
    conditions = standard.StandardRetryConditions(attempts)
    client.meta.events.register("needs-retry.s3", partial(_delay_past_quota, conditions))
    return client


def _delay_past_quota(conditions: Any, **event: Any) -> float | None:
    """Retry by boto3's own rules, also when its client has used up its quota of retries.

    Only a success refills that quota, so asking a busy store for absent files drains it.
    """
    context = standard.RetryEventAdapter().create_retry_context(**event)
    if conditions.is_retryable(context):
        return float(standard.ExponentialBackoff().delay_amount(context))
    return None


def _fail_if_cut(response: Any, operation: Any, **_: Any) -> None:
    """Turn a cut response into a server's error, which boto3 then retries.

    boto3 hands out an object's body unread, when its retries are over. With urllib3 1.x it also
    takes a listing whose body never came for an empty one.
    """
    if response is None or operation.http["method"] == "HEAD":
        return
    http, parsed = response
    if http.status_code == 204:
        return
    try:
        if "Body" in parsed:
            parsed["Body"] = io.BytesIO(parsed["Body"].read())
            return
        if http.raw.tell() >= int(http.headers.get("Content-Length", 0)):
            return
    except _BROKEN:
        pass
    http.status_code = parsed["ResponseMetadata"]["HTTPStatusCode"] = 500
    parsed["Error"] = {"Code": "IncompleteBody", "Message": "The response was cut short."}


def code_of(error: BaseException) -> str:
    """Return the store's code for an error, or an empty string if it gave none."""
    is_answer = isinstance(error, exceptions.ClientError)
    return str(vars(error)["response"]["Error"].get("Code", "")) if is_answer else ""


def explained(path: str, error: BaseException) -> UserError:
    """Return an `Interruption` if the store was busy or out of reach, and else a refusal."""
    if isinstance(error, S3UploadFailedError) and error.__context__:
        error = error.__context__
    passes = isinstance(error, _BROKEN)
    if isinstance(error, exceptions.ClientError):
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        is_busy = any(word in code_of(error) for word in _BUSY_CODES)
        passes = is_busy or status >= 500 or status in (408, 429)
    return (Interruption if passes else StorageError)(f"{path}: {error}")
