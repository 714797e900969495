"""`type: aws-identity`: IAM users and roles. Keys go off, and a deny policy ends the sessions they began."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from operator import not_
from typing import Annotated, Any, Literal

from spend_watchdog.clients.aws import iam
from spend_watchdog.clients.aws.account import AwsAccount, shared_account
from spend_watchdog.clients.aws.errors import AwsFailure, code_of
from spend_watchdog.clients.aws.fanout import LONG_WAIT, SHORT_WAIT
from spend_watchdog.clients.aws.iam import Credential, Principal
from spend_watchdog.clients.aws.settings import AccountSettings
from spend_watchdog.config.settings import Config, Runaway, TargetSettings
from spend_watchdog.config.traits import Effect
from spend_watchdog.config.values import Words, choice, typed
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Finding, Found, Outcome, Resource, Sweep, Target
from spend_watchdog.core.state import Hold
from spend_watchdog.host.threads import in_parallel
from spend_watchdog.targets.read_back import read_back

_READ_BACK_PAUSES = (0, 1, 2, 4)  # IAM's reads trail its writes by a few seconds.
_REFUSALS = ("LimitExceeded", "UnmodifiableEntity")  # These, like a denial, leave no doubt that nothing changed.


def _name(text: str) -> str:
    if "/" in text:
        raise ValueError(f'is more than a name. Write "{text.rpartition("/")[2]}"')
    if not re.fullmatch(r"[\w+=,.@-]{1,64}", text, re.ASCII):
        raise ValueError("is not an IAM name: up to 64 letters, digits and +=,.@_-")
    return text


Names = Words[Annotated[str, typed(_name, str)]]


class IdentitySettings(AccountSettings, TargetSettings):
    users: Names = ()
    roles: Names = ()
    action: Annotated[Literal["disable"], choice("disable")] = "disable"

    def build(self, config: Config) -> Target:
        return IdentityTarget(self, config)

    @classmethod
    def undoer(cls, config: Config, hold: Hold) -> Target:
        return cls(type="aws-identity").build(config)

    def mistakes(self, name: str, config: Config) -> Iterator[tuple[str, str]]:
        if not self.users and not self.roles:
            yield "", "needs users or roles"

    def effect(self, agent: Runaway, config: Config) -> Effect:
        if agent.provider == "ec2":
            return Effect(("launches",))
        return Effect(("calls",)) if agent.provider == "bedrock" else Effect()


class IdentityTarget(Target):
    verbs = ("disable", "disabled")
    nouns = ("credential", "credentials")

    def __init__(self, settings: IdentitySettings, config: Config) -> None:
        self._settings = settings
        self._config = config
        self._callers: dict[AwsAccount, Principal] = {}

    def find(self, sweep: Sweep) -> Found:
        account, found = self._settings.account(), Found()
        principals, own = self._principals()
        found.problems += [f"{principal} is the watchdog's own identity, so it is left alone" for principal in own]
        questions = [(principal, what) for principal in principals for what in iam.kinds_of_credential(principal)]
        answers = in_parallel(questions, lambda asked: iam.credentials(account, *asked), LONG_WAIT)
        for (principal, what), answer in answers.items():
            if not isinstance(answer, Failure):
                found.resources += [_resource(credential, live) for credential, live in answer.items()]
            elif code_of(answer) == "NoSuchEntity":
                found.problems.append(f"account {principal.account} has no {principal}")
            elif what == "Bedrock key":
                found.notes.append(f"only the deny policy blocks any Bedrock keys of {principal}: {answer}")
            else:
                found.problems.append(f"{principal}: {answer}")
        found.problems = list(dict.fromkeys(found.problems))
        return found

    def stop(self, resources: Sequence[Resource], sweep: Sweep) -> Outcome:
        sweep.hold([(resource, self._undo_data(resource.detail)) for resource in resources])
        credentials: dict[Principal, list[Credential]] = {}
        for resource in resources:
            credentials.setdefault(resource.detail.principal, []).append(resource.detail)
        outcome = Outcome()
        results = in_parallel(credentials, lambda principal: self._disable(credentials[principal], sweep), LONG_WAIT)
        for resource in resources:
            result = results[resource.detail.principal]
            if not (why := result if isinstance(result, Failure) else result.get(resource.detail)):
                outcome.stopped.append(resource.label)
                continue
            outcome.survivors.append(f"{resource.label}: {why}")
            # If AWS refused, drop the hold: the owner may now disable it by hand, and a resume must not undo that.
            refused = why is not result and isinstance(why, AwsFailure) and (why.denied or why.code in _REFUSALS)
            if refused and resource.id not in sweep.holds and not self._is_shared(resource.detail.principal):
                outcome.untouched.append(resource.id)
        return outcome

    def undo(self, hold: Hold) -> None:
        data = hold.undo
        account = shared_account(data["profile"], data["role_arn"])
        credential = Credential(Principal(*data["principal"]), data["what"], data["id"])
        # The same name in another account is somebody else.
        if (found := iam.caller(account).account) != credential.principal.account:
            raise Failure(f"it is in account {credential.principal.account}, and the credentials are now for {found}")
        try:
            credential.restore(account)
        except Failure as failure:
            if code_of(failure) != "NoSuchEntity":
                raise

    def probe(self) -> list[Finding]:
        account, findings = self._settings.account(), []
        principals, _ = self._principals()
        for principal, result in in_parallel(principals, partial(self._simulate, account), LONG_WAIT).items():
            if isinstance(result, Failure):
                actions = ", ".join(iam.actions_needed(principal))
                findings.append(Finding("warning", f"{actions}: unproven for {principal}, because {result}"))
                continue
            if allowed := [action for action, ok in result.items() if ok]:
                findings.append(Finding("proven", f"{', '.join(allowed)}: allowed on {principal}"))
            if denied := [action for action, ok in result.items() if not ok]:
                findings.append(Finding("fault", f"missing permission {', '.join(denied)} on {principal}"))
        return findings

    def _principals(self) -> tuple[list[Principal], list[Principal]]:
        """Those named: the ones that may be cut off, and the ones that the watchdog itself works as."""
        settings = self._settings
        me = iam.caller(settings.account())
        named = [me._replace(kind="user", name=name) for name in settings.users]
        named += [me._replace(kind="role", name=name) for name in settings.roles]
        unique = {principal.key: principal for principal in named}
        own = {me.key, *(principal.key for principal in self._own_principals())}
        return [p for key, p in unique.items() if key not in own], [p for key, p in unique.items() if key in own]

    def _own_principals(self) -> list[Principal]:
        """The principals that the config's other AWS parts sign in as, and those that assume their roles."""
        parts: tuple[object, ...] = (*self._config.sources.values(), *self._config.targets.values(), self._settings)
        accounts = {part.account() for part in parts if isinstance(part, AccountSettings)}
        accounts.update([source for account in accounts for source in account.source_accounts()])
        # Credentials that do not work must not hold up the stop. Their last known principal is used.
        for account, answer in in_parallel(accounts - {self._settings.account()}, iam.caller, SHORT_WAIT).items():
            if not isinstance(answer, Failure):
                self._callers[account] = answer
        return [*self._callers.values(), *(Principal.of(arn) for account in accounts if (arn := account.role()))]

    def _is_shared(self, principal: Principal) -> bool:
        """Whether another target may have made the change that this one could not."""
        return any(
            principal.name.lower() in map(str.lower, (*other.users, *other.roles))
            for other in self._config.targets.values()
            if isinstance(other, IdentitySettings) and other is not self._settings
        )

    def _undo_data(self, credential: Credential) -> dict[str, Any]:
        signed_in = {"profile": self._settings.profile, "role_arn": self._settings.role_arn}
        return signed_in | {"principal": list(credential.principal), "what": credential.what, "id": credential.id}

    def _disable(self, credentials: list[Credential], sweep: Sweep) -> dict[Credential, Failure]:
        """Give those that are still live, and why."""
        account, live = self._settings.account(), {}
        for credential in credentials:
            try:
                if sweep.cancelled.is_set():
                    raise Failure("the sweep was called off")
                credential.disable(account)
            except Failure as failure:
                live[credential] = failure
        accepted = [credential for credential in credentials if credential not in live]
        unconfirmed = read_back(lambda: [each for each in accepted if each.is_live(account)], not_, _READ_BACK_PAUSES)
        return live | dict.fromkeys(unconfirmed, Failure("AWS accepted the change, but does not show it"))

    def _simulate(self, account: AwsAccount, principal: Principal) -> dict[str, bool]:
        policy = {"ContextKeyName": "iam:PolicyARN", "ContextKeyType": "string"}
        results = account.items(
            "iam:SimulatePrincipalPolicy",
            "EvaluationResults",
            PolicySourceArn=account.role_arn or iam.arn_of(account, iam.caller(account)),
            ActionNames=iam.actions_needed(principal),
            ResourceArns=[iam.arn_of(account, principal)],
            ContextEntries=[policy | {"ContextKeyValues": [iam.deny_policies(principal)[0]]}],
        )
        return {result["EvalActionName"]: result["EvalDecision"] == "allowed" for result in results}


def _resource(credential: Credential, live: bool) -> Resource:
    return Resource(f"iam:{credential.principal.key}/{credential.id or 'deny'}", str(credential), live, credential)
