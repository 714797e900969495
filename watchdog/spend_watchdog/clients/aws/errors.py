"""botocore's many errors, as a `Failure` that names the cause."""

import re

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.text import safe

NO_CREDENTIALS = (
    "no AWS credentials were found. Give the host an instance role, set profile, "
    "or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
)
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "RequestExpired"}
_REFUSED = {
    "AuthFailure",
    "IncompleteSignature",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidSignatureException",
    "SignatureDoesNotMatch",
    "UnrecognizedClientException",
}
_DENIED = {"AccessDenied", "AccessDeniedException", "UnauthorizedOperation"}
_THROTTLED = {
    "LimitExceededException",
    "RequestLimitExceeded",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
}


class AwsFailure(Failure):
    """AWS answered with an error. `said` is its own account of it."""

    def __init__(self, reason: str, code: str, said: str) -> None:
        super().__init__(reason, permanent=code in _EXPIRED | _REFUSED | _DENIED)
        self.code = code
        self.said = said
        self.denied = code in _DENIED
        self.throttled = code in _THROTTLED


def code_of(failure: Failure) -> str:
    return failure.code if isinstance(failure, AwsFailure) else ""


def explained(error: Exception, action: str) -> Failure:
    """The words name no region or request, so that the same trouble in many regions reads as one."""
    from botocore import exceptions

    match error:
        case Failure():
            return error
        case exceptions.ClientError():
            details = error.response.get("Error", {})
            return _answered(action, details.get("Code") or "no error code", details.get("Message") or "")
        case exceptions.NoCredentialsError():
            return Failure(NO_CREDENTIALS, permanent=True, unsent=True)
        case exceptions.SSOError() | exceptions.TokenRetrievalError():
            return Failure(
                "the AWS single sign-on session has expired. Run: aws sso login", permanent=True, unsent=True
            )
        case exceptions.ProfileNotFound() | exceptions.PartialCredentialsError() | exceptions.ConfigParseError():
            return Failure(f"the AWS credentials cannot be loaded: {error}", permanent=True, unsent=True)
        case exceptions.ReadTimeoutError() | exceptions.ConnectTimeoutError():
            return Failure(f"{action} timed out", unsent=isinstance(error, exceptions.ConnectTimeoutError))
        case exceptions.EndpointConnectionError():
            return Failure(f"cannot connect to AWS for {action}", unsent=True)
        case exceptions.ConnectionClosedError():
            return Failure(f"AWS closed the connection during {action}")
        case exceptions.BotoCoreError() | ValueError() | RuntimeError():
            return Failure(f"{action} failed: {safe(str(error), 300)}")
    return Failure(f"{action} got an answer that is not AWS's ({type(error).__name__})")


def _answered(action: str, code: str, message: str) -> AwsFailure:
    said = safe(re.sub(r"\s*Encoded authorization failure message.*", "", message, flags=re.S).strip(), 300)
    if code in _EXPIRED:
        reason = f"the AWS credentials have expired, or this host's clock is wrong ({code})"
    elif code in _REFUSED:
        # AWS's own message can quote the signed request, session token included.
        said, hint = "", ", or the region is not enabled" if code != "SignatureDoesNotMatch" else ""
        reason = f"AWS refused the credentials for {action} ({code}): they are wrong or deactivated{hint}"
    elif code in _DENIED:
        by = "a service control policy denies" if "service control policy" in message else "missing permission"
        reason = f"access denied: {by} {action} ({code})"
    elif code in _THROTTLED:
        reason = f"AWS throttled {action} ({code})"
    else:
        reason = f"{action} failed ({code})" + (f": {said}" if said and not code.isdigit() else "")
    return AwsFailure(reason, code, said)
