"""One set of AWS credentials, and every call made with them."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from threading import RLock
from typing import TYPE_CHECKING, Any

from spend_watchdog.clients.aws.errors import NO_CREDENTIALS, explained
from spend_watchdog.clients.paging import every_page
from spend_watchdog.core.errors import Failure

if TYPE_CHECKING:
    import boto3

Reply = dict[str, Any]

_CLIENT_NAMES = {"elasticloadbalancing": "elbv2"}
# A page's token: its name in the request, and in the reply.
_TOKENS = {
    "bedrock": ("nextToken", "nextToken"),
    "ce": ("NextPageToken", "NextPageToken"),
    "elasticloadbalancing": ("Marker", "NextMarker"),
    "iam": ("Marker", "Marker"),
}


def shared_account(profile: str | None, role_arn: str | None) -> "AwsAccount":
    """Sources and targets share their clients, so that a stop does not begin by building them."""
    environment = frozenset(item for item in os.environ.items() if item[0].startswith(("AWS_", "HOME")))
    return _account(profile, role_arn, environment)


@lru_cache(maxsize=64)
def _account(profile: str | None, role_arn: str | None, environment: object) -> "AwsAccount":
    return AwsAccount(profile, role_arn)


class AwsAccount:
    def __init__(self, profile: str | None, role_arn: str | None) -> None:
        self.profile = profile
        self.role_arn = role_arn
        self._lock = RLock()  # Clients are thread-safe, and a session is not.
        self._session: boto3.Session | None = None
        self._files: list[float] = []
        self._clients: dict[tuple[str, str], Any] = {}

    def call(self, action: str, region: str | None = None, /, **params: Any) -> Reply:
        """`action` is the IAM action, as in ec2:DescribeRegions, so that a denial can name it."""
        from botocore import xform_name

        service, operation = action.split(":")
        try:
            reply: Reply = getattr(self._client(service, region), xform_name(operation))(**params)
        except Exception as error:  # Parsers and credential providers raise errors with no common base.
            raise explained(error, action) from None
        return reply

    def pages(self, action: str, key: str, region: str | None = None, /, **params: Any) -> Iterator[list[Any]]:
        """The list under `key` in each page."""
        asks, answers = _TOKENS.get(action.split(":")[0], ("NextToken", "NextToken"))

        def fetch(token: str | None) -> tuple[list[list[Any]], bool, str | None]:
            page = self.call(action, region, **params, **({asks: token} if token else {}))
            if key not in page:  # botocore reads a proxy's web page as a reply with nothing in it.
                raise Failure(f"{action} got an answer that is not AWS's")
            return [page[key]], bool(page.get(answers)), page.get(answers)

        return every_page(action, fetch)

    def items(self, action: str, key: str, region: str | None = None, /, **params: Any) -> list[Any]:
        return [item for page in self.pages(action, key, region, **params) for item in page]

    def home(self) -> str:
        """The region for calls that have none of their own. Raises if there are no credentials."""
        try:
            return self._open().region_name
        except Exception as error:
            raise explained(error, "loading the AWS credentials") from None

    def source_accounts(self) -> list["AwsAccount"]:
        """The accounts whose credentials these are obtained with, nearest first."""
        found = [shared_account(self.profile, None)] if self.role_arn else []
        name = self._setting("source_profile")
        while name and (source := shared_account(name, None)) not in found:
            found.append(source)
            name = source._setting("source_profile")
        return found

    def role(self) -> str | None:
        """The ARN of the role that is assumed, where the settings tell."""
        return self.role_arn or self._setting("role_arn")

    def _setting(self, name: str) -> str | None:
        """From the profile, whether or not its credentials work."""
        from botocore.exceptions import BotoCoreError
        from botocore.session import Session

        with suppress(BotoCoreError):
            return Session(profile=self.profile).get_scoped_config().get(name)
        return None

    def _client(self, service: str, region: str | None) -> Any:
        from botocore.config import Config

        with self._lock:
            key = service, region or self.home()
            session = self._open()
            if key not in self._clients:
                attempts = 1 if service == "ce" else 3  # Cost Explorer charges for each.
                config = Config(retries={"mode": "standard", "total_max_attempts": attempts})
                name: Any = _CLIENT_NAMES.get(service, service)
                self._clients[key] = session.client(name, key[1], config=config)
            return self._clients[key]

    def _open(self) -> "boto3.Session":
        with self._lock:
            # A session reads its files once, and keys that were rotated must not need a restart.
            if self._session is None or self._files != _file_times():
                self._files, self._session, self._clients = _file_times(), None, {}
                self._session = self._new_session()
            return self._session

    def _new_session(self) -> "boto3.Session":
        import boto3
        import botocore.session
        from botocore.config import Config
        from botocore.credentials import DeferredRefreshableCredentials

        from spend_watchdog.clients.aws.models import LOADER

        # It logs tracebacks for errors that reach us anyway, and whole requests when debugging.
        logging.getLogger("botocore").setLevel(logging.CRITICAL)
        core = botocore.session.Session(profile=self.profile)
        core.register_component("data_loader", LOADER)
        # Both also apply to the client with which botocore assumes a profile's role.
        core.set_default_client_config(Config(connect_timeout=5, read_timeout=20))
        core.set_config_variable("region", core.get_config_variable("region") or "us-east-1")
        if self.role_arn:
            shared_account(self.profile, None).home()
            core._credentials = DeferredRefreshableCredentials(self._assume_role, "assume-role")  # type: ignore[attr-defined]
        elif core.get_credentials() is None:
            raise Failure(NO_CREDENTIALS, permanent=True, unsent=True)
        return boto3.Session(botocore_session=core)

    def _assume_role(self) -> dict[str, str]:
        source = shared_account(self.profile, None)
        try:
            reply = source.call("sts:AssumeRole", RoleArn=self.role_arn, RoleSessionName="spend-watchdog")
        except Failure as failure:
            reason = f"cannot assume {self.role_arn}: {failure}"
            raise Failure(reason, permanent=failure.permanent, unsent=True) from None
        granted = reply["Credentials"]
        return {
            "access_key": granted["AccessKeyId"],
            "secret_key": granted["SecretAccessKey"],
            "token": granted["SessionToken"],
            "expiry_time": granted["Expiration"].isoformat(),
        }


def _file_times() -> list[float]:
    times = []
    for variable, name in (("AWS_SHARED_CREDENTIALS_FILE", "credentials"), ("AWS_CONFIG_FILE", "config")):
        with suppress(OSError):
            times.append(os.stat(os.path.expanduser(os.environ.get(variable, f"~/.aws/{name}"))).st_mtime)
    return times
