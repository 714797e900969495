"""Stand-ins for the key and usage APIs of OpenAI, Anthropic, OpenRouter and LiteLLM.

Each reply is held to its provider's SDK type, where there is one. Pages are short, so that a few keys need several.
"""

import json
import re
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256

from spend_watchdog.core.units import iso
from spend_watchdog.demo.loopback import Response
from spend_watchdog.demo.standins import OpenAIStandIn
from tests.support import faults

LONG_AGO = 1_700_000_000
SDK_DEPRECATIONS = "ignore::DeprecationWarning:pydantic.main"  # OpenRouter's types require such fields.


@dataclass
class FakeKey:
    id: str
    name: str
    secret: str
    place: str  # Its project or workspace.
    created: float
    usage: float = 0
    off: bool = False
    deleted: bool = False
    cents: int | None = None  # OpenAI's spend limit.
    used: float | None = None
    extra: dict | None = None  # Overrides what is reported.

    @property
    def hint(self):
        return f"{self.secret[:8]}...{self.secret[-4:]}"

    @property
    def works(self):
        return not (self.off or self.deleted or self.cents == 1)


def held_to(type_, body):
    type_.model_validate_json(json.dumps(body), strict=True, extra="forbid")
    return body


class Provider:
    secret = "sk-admin-0123456789abcdef"
    page_size = 3
    setting = "api_key"
    suffix = ""

    def __init__(self, now):
        self.now = now
        self.keys = {}
        self.writes = []
        self.deaf = False  # It accepts changes and makes none.
        self.server = faults.Flaky(self._answer)

    def add(self, name, place="first", created=LONG_AGO, secret=None, **state):
        secret = secret or f"sk-{sha256(name.encode()).hexdigest()[:24]}"
        key = FakeKey(self.id_for(name, secret), name, secret, place, created, **state)
        self.keys[key.id] = key
        return key

    def id_for(self, name, secret):
        return sha256(secret.encode()).hexdigest()

    def source(self, url, secret=None):
        return f'{{type: {self.type}, {self.setting}: {secret or self.secret}, base_url: "{url}{self.suffix}"}}'

    def spend(self, key, usd):
        key.usage += usd

    def stopped(self):
        return sorted(key.name for key in self.keys.values() if not key.works)

    def live(self, place=None):
        return [key for key in list(self.keys.values()) if not key.deleted and place in (None, key.place)]

    def places(self):
        return list(dict.fromkeys(["first", *(key.place for key in list(self.keys.values()))]))

    def change(self, key, **state):
        self.writes.append((key.name, state))
        if not self.deaf:
            vars(key).update(state)

    def _answer(self, request):
        secret = request.headers["Authorization"].removeprefix("Bearer ")
        caller = next((key for key in self.live() if key.secret == secret and key.works), None)
        if secret != self.secret and not caller:
            return faults.error(401)
        query = {name: values[0] for name, values in request.query.items()}
        body = json.loads(request.body or "null")
        answer = self.route(request, query, body, None if secret == self.secret else caller)
        answer = Response(answer) if isinstance(answer, dict) else answer or faults.error(404)
        return answer._replace(headers={"Date": self.date()})

    def date(self):
        """None by default, since the real clock's would differ from the test's."""
        return ""

    def after(self, items, cursor):
        start = [item["id"] for item in items].index(cursor) + 1 if cursor else 0
        page = items[start : start + self.page_size]
        ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {}
        return {"data": page, "has_more": start + self.page_size < len(items), **ends}


class OpenAI(Provider):
    type, setting, suffix = "openai", "admin_key", "/v1"

    def __init__(self, now):
        super().__init__(now)
        self.read_only = False
        self.enforces = True
        self.usage = OpenAIStandIn(now)
        self.usage.rows = self._rows
        self.spent = []

    def id_for(self, name, secret):
        return f"key_{name}"

    def spend(self, key, usd):
        row = {"input_tokens": round(usd * 100_000), "output_tokens": 0, "num_model_requests": 1}
        self.spent.append((self.now(), row | {"model": "gpt-4-turbo", "api_key_id": key.id, "project_id": key.place}))
        key.usage += usd

    def _rows(self, kind, width):
        rows = {}
        for at, row in self.spent if kind == "completions" else ():
            rows.setdefault(int(at // width * width), []).append(row)
        return rows

    def route(self, request, query, body, caller):
        import openai.types.admin.organization as sdk
        from openai.types.admin.organization import projects

        if caller:
            return faults.error(403)
        if "/usage/" in request.path:
            short = {"limit": ["25"]} if request.path.endswith("/completions") else {}
            return self.usage(request._replace(query=request.query | short))
        if request.path == "/v1/organization/projects":
            listed = [{"id": id, "object": "organization.project", "created_at": LONG_AGO} for id in self.places()]
            return self.after([held_to(sdk.Project, project) for project in listed], query.get("after"))
        if not (match := re.fullmatch(r"/v1/organization/projects/(\w+)/api_keys(?:/(\w+))?", request.path)):
            return None
        if not match[2]:
            return self.after([self._shown(key) for key in self.live(match[1])], query.get("after"))
        if request.method != "GET" and self.read_only:
            return Response({"error": "Missing scopes: api.management.write"}, 403)
        key = self.keys.get(match[2])
        if not key or key.place != match[1] or (key.deleted and query.get("include_disabled") != "true"):
            return None
        if request.method == "DELETE":
            self.change(key, deleted=True)
            gone = {"object": "organization.project.api_key.deleted", "id": key.id, "deleted": True}
            return held_to(projects.APIKeyDeleteResponse, gone)
        if request.method == "POST":
            limit = body["spend_limit"]
            assert limit is None or (limit["currency"], limit["interval"]) == ("USD", "month")
            self.change(key, cents=limit and limit["threshold_amount"])
        return self._shown(key)

    def _shown(self, key):
        from openai.types.admin.organization.projects import ProjectAPIKey

        status = "enforcing" if self.enforces and key.usage * 100 >= (key.cents or 0) else "inactive"
        limit = {"threshold_amount": key.cents, "currency": "USD", "interval": "month"}
        shown = {
            "object": "organization.project.api_key",
            "id": key.id,
            "name": key.name,
            "redacted_value": key.hint,
            "created_at": int(key.created),
            "last_used_at": key.used and int(key.used),
            "owner": {"type": "user"},
            "owner_project_access": "active",
            "status": "inactive" if key.deleted else "active",
            "spend_limit": key.cents and limit | {"enforcement": {"status": status}},
        }
        return held_to(ProjectAPIKey, shown)


class Anthropic(Provider):
    type, setting = "anthropic", "admin_key"
    buckets_per_page = 25
    DIMENSIONS = ("api_key_id", "workspace_id", "model", "service_tier", "context_window", "speed")

    def __init__(self, now):
        super().__init__(now)
        self.rows = []

    def id_for(self, name, secret):
        return f"apikey_{name}"

    def spend(self, key, usd):
        self.use(self.now(), round(usd * 200_000), api_key_id=key.id, model="claude-opus-4-8")

    def use(self, at, uncached=0, short=0, long=0, searches=0, **fields):
        row = {
            "uncached_input_tokens": uncached,
            "cache_read_input_tokens": 0,
            "output_tokens": 0,
            "cache_creation": {"ephemeral_5m_input_tokens": short, "ephemeral_1h_input_tokens": long},
            "server_tool_use": {"web_search_requests": searches},
            "model": "claude-sonnet-4-5",
            "service_tier": "standard",
            "context_window": "0-200k",
        }
        self.rows.append((at, row | fields))

    def route(self, request, query, body, caller):
        if caller or not request.headers["anthropic-version"]:
            return faults.error(401 if caller else 400)
        if request.path == "/v1/organizations/usage_report/messages":
            grouped = request.query["group_by[]"]
            if "speed" in grouped and request.headers["anthropic-beta"] != "fast-mode-2026-02-01":
                return faults.error(400)
            return self._report(query, grouped)
        if request.path == "/v1/organizations/api_keys":
            return self.after([self._shown(key) for key in self.keys.values()], query.get("after_id"))
        key = self.keys.get(request.path.removeprefix("/v1/organizations/api_keys/"))
        if key and request.method == "POST":
            if key.deleted:
                return faults.error(400)
            self.change(key, off=body["status"] == "inactive", deleted=body["status"] == "archived")
        return key and self._shown(key)

    def _report(self, query, grouped):
        width = {"1m": 60, "1h": 3600}[query["bucket_width"]]
        assert int(query["limit"]) <= {60: 1440, 3600: 168}[width]
        first = int(datetime.fromisoformat(query.get("page", query["starting_at"])).timestamp()) // width * width
        until = self.now() + 1
        if "ending_at" in query:
            until = min(until, datetime.fromisoformat(query["ending_at"]).timestamp() - width)
        starts, size = range(first, int(until), width), self.buckets_per_page
        hidden = dict.fromkeys(set(self.DIMENSIONS) - set(grouped))
        buckets = [
            {
                "starting_at": iso(start),
                "ending_at": iso(start + width),
                "results": [row | hidden for at, row in self.rows if start <= at < start + width],
            }
            for start in starts[:size]
        ]
        more = len(starts) > size
        return {"data": buckets, "has_more": more, "next_page": iso(starts[size]) if more else None}

    def _shown(self, key):
        from anthropic.types.organization import APIKey

        shown = {
            "type": "api_key",
            "id": key.id,
            "name": key.name,
            "created_at": iso(key.created),
            "key_type": "legacy_workspace",
            "partial_key_hint": key.hint,
            "scope": {"type": "workspace", "workspace_id": key.place},
            "status": "archived" if key.deleted else "inactive" if key.off else "active",
        }
        return held_to(APIKey, shown)


class OpenRouter(Provider):
    type, suffix = "openrouter", "/api/v1"

    def route(self, request, query, body, caller):
        from openrouter import components, operations

        path = request.path.removeprefix("/api/v1/")
        if path == "key":
            own = {
                **self._counters(caller or FakeKey("", "", self.secret, "first", LONG_AGO)),
                **dict.fromkeys(("is_management_key", "is_provisioning_key"), caller is None),
                **dict.fromkeys(("effective_budget", "organization_id")),
                "allowed_data_regions": ["global"],
                "budgets": [],
                "is_free_tier": False,
                "free_model_daily_requests": {"limit": 0, "remaining": 0, "used": 0},
                "rate_limit": {"interval": "10s", "note": "", "requests": -1},
            }
            return held_to(operations.GetCurrentKeyResponse, {"data": own})
        if caller:
            return faults.error(401)
        page = slice(start := int(query.get("offset", 0)), start + self.page_size)
        if path == "workspaces":
            blank = dict.fromkeys(("created_by", "description", "updated_at")) | {"created_at": iso(LONG_AGO)}
            spaces = [blank | dict.fromkeys(("id", "name", "slug", "default_guardrail_id"), id) for id in self.places()]
            return held_to(components.ListWorkspacesResponse, {"data": spaces[page], "total_count": len(spaces)})
        if path == "keys":
            keys = self.live(query.get("workspace_id", "first"))
            keys = [key for key in keys if not key.off or query.get("include_disabled") == "true"]
            return held_to(operations.ListResponseBody, {"data": [self._shown(key) for key in keys[page]]})
        key = self.keys.get(path.removeprefix("keys/"))
        if not key or key.deleted:
            return None
        if request.method == "DELETE":
            self.change(key, deleted=True)
            return held_to(operations.DeleteKeysResponse, {"deleted": True, "propagation_seconds": 0})
        if request.method == "PATCH":
            self.change(key, off=held_to(operations.UpdateKeysRequestBody, body)["disabled"])
        return held_to(operations.GetKeyResponse, {"data": self._shown(key)})

    def _counters(self, key):
        spans = ("", "_daily", "_weekly", "_monthly")
        return {
            **{f"usage{span}": key.usage for span in spans},
            **{f"byok_usage{span}": 0 for span in spans},
            **dict.fromkeys(("limit", "limit_remaining", "limit_reset", "creator_user_id")),
            "include_byok_in_limit": False,
            "label": key.hint,
            "workspace_id": key.place,
            **(key.extra or {}),
        }

    def _shown(self, key):
        about = {"hash": key.id, "name": key.name, "disabled": key.off, "created_at": iso(key.created), "tags": []}
        return self._counters(key) | about | dict.fromkeys(("external_user", "last_used_at", "updated_at"))


class LiteLLM(Provider):
    """The proxy has no client SDK. These shapes are those of its 1.114 routes."""

    type = "litellm"

    def __init__(self, now):
        super().__init__(now)
        self.roles = {}  # By key name. A key with none belongs to no user, and may not list.
        self.calls = None  # The spend logs. With None, the proxy is too old to have their route.

    def log(self, key, usd, ago=0, took=1, **fields):
        """Only the row. `spend` moves the key's total."""
        times = {"startTime": iso(self.now() - ago - took), "endTime": iso(self.now() - ago)}
        row = {"request_id": f"r{len(self.calls)}", "api_key": key.id if key else "litellm_proxy_master_key"}
        row |= {"spend": usd, "total_tokens": 1000, "model": "gpt-5", "team_id": "", "status": "success"}
        self.calls.append(row | times | {"metadata": {"user_api_key_alias": key and key.name}} | fields)

    def _spend_logs(self, query):
        start, end = (query[name].replace(" ", "T") + "Z" for name in ("start_date", "end_date"))
        rows = [row for row in self.calls if start <= row["startTime"] <= end]
        rows.sort(key=lambda row: row[query["sort_by"]], reverse=True)
        size, page = int(query["page_size"]), int(query["page"])
        return {"data": rows[(page - 1) * size : page * size], "total_pages": -(-len(rows) // size)}

    def route(self, request, query, body, caller):
        role = self.roles.get(caller.name) if caller else "proxy_admin"
        if request.path == "/key/info":
            key = self.keys.get(query["key"]) if "key" in query else caller
            return key and {"key": key.id, "info": self._shown(key)}
        if role is None:
            return faults.error(403)
        if request.path == "/spend/logs/v2":
            return None if self.calls is None else self._spend_logs(query)
        if request.path == "/user/info":
            return {"user_id": "u", "user_info": {"user_role": role}}
        if request.path == "/key/list":
            assert int(query["size"]) <= 100
            if "user_id" in query:
                return {"keys": [], "total_pages": 0} if role.startswith("proxy_admin") else faults.error(403)
            keys, start = self.live()[::-1], (int(query["page"]) - 1) * self.page_size
            page = [{"token": key.id, **self._shown(key)} for key in keys[start : start + self.page_size]]
            return {"keys": page, "total_count": len(keys), "total_pages": -(-len(keys) // self.page_size)}
        if role != "proxy_admin":
            return faults.error(403)
        key = self.keys.get(body.get("key") or body["keys"][0])
        if key:
            states = {"/key/block": {"off": True}, "/key/unblock": {"off": False}, "/key/delete": {"deleted": True}}
            self.change(key, **states[request.path])
        return key and self._shown(key)

    def _shown(self, key):
        shown = {"key_alias": key.name, "spend": key.usage, "blocked": key.off or None, "budget_reset_at": None}
        status = "deleted" if key.deleted else "revoked" if key.off else "active"
        return shown | {"created_at": iso(key.created), "status": status} | (key.extra or {})


PROVIDERS = {provider.type: provider for provider in (OpenAI, Anthropic, OpenRouter, LiteLLM)}


def watch(world, source, rules="r: {sources: api, spend: 1000, within: 1h}", target=None, more="", **options):
    """Run `world` on a real source named `api` and, if given, a real `api-key` target named `keys`."""
    parts = f"timezone: UTC\nsources:\n  api: {source}\n{more}\n"
    parts += 'alerts: {team: {type: slack, webhook_url: "http://127.0.0.1:1/scripted"}}\n'
    parts += f"targets: {{keys: {{type: api-key, source: api, {target}}}}}\n" if target else ""
    world.configure(rules, parts, real=["api", "other", "keys"], **options)
