"""IAM users and roles, and the credentials that let one in."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from spend_watchdog.clients.aws.account import AwsAccount
from spend_watchdog.clients.aws.errors import code_of
from spend_watchdog.core.errors import Failure

# A managed policy, because the right to write an inline one is the right to grant anything.
_DENY_ALL = "arn:{partition}:iam::aws:policy/AWSDenyAll"
_SPARE_NAME = "spend-watchdog-deny-all"
_DOCUMENT = {"Version": "2012-10-17", "Statement": [{"Effect": "Deny", "Action": "*", "Resource": "*"}]}
_POLICY_ACTIONS = {
    "user": ("iam:ListAttachedUserPolicies", "iam:AttachUserPolicy", "iam:DetachUserPolicy"),
    "role": ("iam:ListAttachedRolePolicies", "iam:AttachRolePolicy", "iam:DetachRolePolicy"),
}
# How keys are listed, where they are in the reply, what a key's id is called, and how one is switched.
_KEY_ACTIONS = {
    "access key": ("iam:ListAccessKeys", "AccessKeyMetadata", "AccessKeyId", "iam:UpdateAccessKey"),
    "Bedrock key": (
        "iam:ListServiceSpecificCredentials",
        "ServiceSpecificCredentials",
        "ServiceSpecificCredentialId",
        "iam:UpdateServiceSpecificCredential",
    ),
}
DENY = "deny policy"


class Principal(NamedTuple):
    partition: str
    account: str
    kind: str
    name: str

    @classmethod
    def of(cls, arn: str) -> "Principal":
        """From the ARN of a user, a role or a role's session."""
        _, partition, _, _, account, resource = arn.split(":", 5)
        kind, *path = resource.split("/")
        if kind == "assumed-role":
            return cls(partition, account, "role", path[0])
        return cls(partition, account, kind, path[-1] if path else "")

    @property
    def key(self) -> str:
        """IAM's names ignore case."""
        return f"{self.account}/{self.kind}/{self.name.lower()}"

    @property
    def param(self) -> dict[str, str]:
        """Sent with every call: without a name, IAM acts on the caller."""
        return {f"{self.kind.title()}Name": self.name}

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


def caller(account: AwsAccount) -> Principal:
    return Principal.of(account.call("sts:GetCallerIdentity")["Arn"])


def arn_of(account: AwsAccount, principal: Principal) -> str:
    """With its path, which neither a name nor a session's ARN tells."""
    action = "iam:GetUser" if principal.kind == "user" else "iam:GetRole"
    return str(account.call(action, **principal.param)[principal.kind.title()]["Arn"])


@dataclass(frozen=True)
class Credential:
    """One key of a user, or all sessions of a user or role, which a deny policy disables."""

    principal: Principal
    what: str
    id: str = ""

    def __str__(self) -> str:
        return f"{self.principal} ({DENY})" if self.what == DENY else f"{self.what} {self.id} of {self.principal}"

    def is_live(self, account: AwsAccount) -> bool:
        """Whether it still lets the principal in."""
        return credentials(account, self.principal, self.what).get(self, False)

    def disable(self, account: AwsAccount) -> None:
        if self.what != DENY:
            self._set(account, "Inactive")
            return
        attach, (usual, spare) = _POLICY_ACTIONS[self.principal.kind][1], deny_policies(self.principal)
        try:
            account.call(attach, PolicyArn=usual, **self.principal.param)
        except Failure as failure:
            if code_of(failure) != "NoSuchEntity" or "AWSDenyAll" not in str(failure):
                raise
            # An emulator may have none of AWS's own policies.
            with suppress(Failure):
                account.call("iam:CreatePolicy", PolicyName=_SPARE_NAME, PolicyDocument=json.dumps(_DOCUMENT))
            account.call(attach, PolicyArn=spare, **self.principal.param)

    def restore(self, account: AwsAccount) -> None:
        """It looks first, so that a change that was never allowed needs no permission to be undone."""
        if self.what == DENY:
            for policy in _attached_denials(account, self.principal):
                account.call(_POLICY_ACTIONS[self.principal.kind][2], PolicyArn=policy, **self.principal.param)
        elif credentials(account, self.principal, self.what).get(self) is False:
            self._set(account, "Active")

    def _set(self, account: AwsAccount, status: str) -> None:
        _, _, id_name, update = _KEY_ACTIONS[self.what]
        account.call(update, Status=status, **{id_name: self.id}, **self.principal.param)


def kinds_of_credential(principal: Principal) -> Sequence[str]:
    """The policy comes first: with it in place, the agent can make no new key."""
    return (DENY, *_KEY_ACTIONS) if principal.kind == "user" else (DENY,)


def actions_needed(principal: Principal) -> list[str]:
    """To disable the principal, and to restore it."""
    keys = [actions[3] for actions in _KEY_ACTIONS.values() if principal.kind == "user"]
    return [*_POLICY_ACTIONS[principal.kind][1:], *keys]


def credentials(account: AwsAccount, principal: Principal, what: str) -> dict[Credential, bool]:
    """Those of one kind, and whether each is live."""
    if what == DENY:
        return {Credential(principal, DENY): not _attached_denials(account, principal)}
    action, where, id_name, _ = _KEY_ACTIONS[what]
    return {
        Credential(principal, what, key[id_name]): key["Status"] == "Active"
        for key in account.items(action, where, **principal.param)
        if "bedrock" in key.get("ServiceName", "bedrock") and key["Status"] != "Expired"
    }


def deny_policies(principal: Principal) -> tuple[str, str]:
    spare = f"arn:{principal.partition}:iam::{principal.account}:policy/{_SPARE_NAME}"
    return _DENY_ALL.format(partition=principal.partition), spare


def _attached_denials(account: AwsAccount, principal: Principal) -> list[str]:
    attached = account.items(_POLICY_ACTIONS[principal.kind][0], "AttachedPolicies", **principal.param)
    return [policy["PolicyArn"] for policy in attached if policy["PolicyArn"] in deny_policies(principal)]
