"""Every service that the pinned config names, on one loopback port.

What they know is one JSON object, which is saved beside the state folder: see `pinned/providers.json`.
"""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from urllib.parse import parse_qsl, urlsplit

ACCOUNT = "123456789012"
CREATED = "2025-01-01T00:00:00Z"
WIDTHS = {"1m": 60, "1h": 3600, "1d": 86400}


def seconds(text):
    return int(datetime.fromisoformat(text).timestamp())


def iso(time):
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def tags(**fields):
    return "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())


def page(*items):
    return {"data": items, "has_more": False}


class Providers(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, known):
        super().__init__(("127.0.0.1", 0), Handler)
        self.known = known
        self.now = 0
        self.slack_is_down = False
        self.messages = []  # Those that Slack took.
        self.call_hangs = Event()
        self.address = f"127.0.0.1:{self.server_port}"
        self._closed = Event()
        Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self._closed.set()
        self.shutdown()
        self.server_close()

    def switches(self):
        """All that a stop changes at a provider."""
        known = self.known
        return {
            "openai limit": known["openai"]["limit"],
            "anthropic": known["anthropic"]["status"],
            "openrouter disabled": known["openrouter"]["disabled"],
            "litellm blocked": known["litellm"]["blocked"],
            "instances": {id: instance["state"] for id, instance in known["instances"].items()},
            **known["iam"],
        }

    def slack(self, method, path, query, body):
        if self.slack_is_down:
            return 503
        self.messages.append(json.dumps(body))
        return "ok"

    def upstream(self, method, path, query, body):
        if body["messages"][0]["content"] == "hang":
            self.call_hangs.set()
            self._closed.wait()
        usage = {"prompt_tokens": 80_000, "completion_tokens": 1500, "total_tokens": 81_500}
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Done."}}
        return {"object": "chat.completion", "model": body["model"], "choices": [choice], "usage": usage}

    def openai(self, method, path, query, body):
        known = self.known["openai"]
        if "/usage/" in path:
            usage = known["usage"] if path.endswith("/completions") else {}
            buckets = self._buckets(usage, int(query["start_time"]), int(query.get("end_time", 0)), query)
            return page(*({"start_time": start, "end_time": end, "results": rows} for start, end, rows in buckets))
        if path.endswith("/projects"):
            return page({"id": "proj_research", "name": "research"})
        if method == "POST":
            known["limit"] = body["spend_limit"] and body["spend_limit"]["threshold_amount"]
        limit = {"threshold_amount": known["limit"], "currency": "USD", "interval": "month"}
        key = {
            "id": "key_agent",
            "name": "agent",
            "redacted_value": "sk-proj-...wxyz",
            "created_at": seconds(CREATED),
            "status": "active",
            "spend_limit": known["limit"] and limit | {"enforcement": {"status": "enforcing"}},
        }
        return page(key) if path.endswith("/api_keys") else key

    def anthropic(self, method, path, query, body):
        known = self.known["anthropic"]
        if path.endswith("/usage_report/messages"):
            until = seconds(query["ending_at"]) if "ending_at" in query else 0
            buckets = self._buckets(known["usage"], seconds(query["starting_at"]), until, query)
            return page(*({"starting_at": iso(a), "ending_at": iso(b), "results": rows} for a, b, rows in buckets))
        if method == "POST":
            known["status"] = body["status"]
        key = {"id": "apikey_agent", "name": "agent", "created_at": CREATED, "partial_key_hint": "sk-ant-...wxyz"}
        key["status"] = known["status"]
        return page(key) if path.endswith("/api_keys") else key

    def openrouter(self, method, path, query, body):
        known = self.known["openrouter"]
        if method == "PATCH":
            known["disabled"] = body["disabled"]
        key = {"hash": "a" * 64, "name": "agent", "label": "sk-or-...wxyz", "created_at": CREATED, "byok_usage": 0}
        if path == "key":
            return {"data": {"label": "sk-or-...mgmt", "usage": 0, "byok_usage": 0, "is_management_key": True}}
        if path == "workspaces":
            return {"data": [] if int(query.get("offset", 0)) else [{"id": "main"}], "total_count": 1}
        if path == "keys":
            return {"data": [] if int(query.get("offset", 0)) else [key | known]}
        return {"data": key | known}

    def litellm(self, method, path, query, body):
        known = self.known["litellm"]
        if method == "POST":
            known["blocked"] = path == "key/block"
        key = {"token": "b" * 64, "key_alias": "agent", "created_at": CREATED, "budget_reset_at": None} | known
        if path == "key/info":
            return {"key": key["token"], "info": key} if "key" in query else 404
        if path == "user/info":
            return {"user_id": "admin", "user_info": {"user_role": "proxy_admin"}}
        return {"keys": [key], "total_count": 1, "total_pages": 1} if path == "key/list" else key

    def aws_json(self, action, asked):
        if action == "GetProducts":
            kind = next(each["Value"] for each in asked["Filters"] if each["Field"] == "instanceType")
            terms = {"OnDemand": {"a": {"priceDimensions": {"b": {"pricePerUnit": self.known["hourly"][kind]}}}}}
            return {"PriceList": [json.dumps({"product": {"attributes": {"instanceType": kind}}, "terms": terms})]}
        if action == "GetCostAndUsage":
            days = [
                {"TimePeriod": {"Start": day}, "Groups": [{"Keys": ["Amazon S3", ACCOUNT], "Metrics": cost}]}
                for day, cost in self.known["bill"].items()
                if asked["TimePeriod"]["Start"] <= day < asked["TimePeriod"]["End"]
            ]
            return {"ResultsByTime": days}
        bedrock = self.known["bedrock"]
        if action == "ListMetrics":
            names = bedrock["metrics"] if asked["Namespace"] == "AWS/Bedrock" else ()
            dimensions = [{"Name": "ModelId", "Value": bedrock["profile"]}]
            return {"Metrics": [{"MetricName": name, "Dimensions": dimensions} for name in names]}
        if action == "GetMetricData":
            return {"MetricDataResults": [self._series(query, asked) for query in asked["MetricDataQueries"]]}
        return 404

    def inference_profiles(self):
        bedrock = self.known["bedrock"]
        models = [{"modelArn": f"arn:aws:bedrock:us-east-1::foundation-model/{bedrock['model']}"}]
        return {"inferenceProfileSummaries": [{"inferenceProfileId": bedrock["profile"], "models": models}]}

    def aws_query(self, asked):
        action, iam = asked["Action"], self.known["iam"]
        match action:
            case "StopInstances":
                for id in (value for name, value in asked.items() if name.startswith("InstanceId.")):
                    self.known["instances"][id] |= {"state": "stopped", "stopped": iso(self.now)}
            case "UpdateAccessKey":
                iam["access keys"][asked["AccessKeyId"]] = asked["Status"]
            case "AttachUserPolicy":
                iam["policies"] = sorted({*iam["policies"], asked["PolicyArn"]})
            case "DetachUserPolicy":
                iam["policies"] = sorted(set(iam["policies"]) - {asked["PolicyArn"]})
        keys = (tags(member=tags(AccessKeyId=id, Status=status)) for id, status in iam["access keys"].items())
        body = {
            "GetCallerIdentity": tags(Arn=f"arn:aws:iam::{ACCOUNT}:user/watchdog", Account=ACCOUNT),
            "DescribeRegions": tags(regionInfo=tags(item=tags(regionName="us-east-1"))),
            "DescribeInstances": tags(reservationSet=tags(item=tags(instancesSet="".join(self._instances())))),
            "DescribeNatGateways": tags(natGatewaySet=""),
            "DescribeLoadBalancers": tags(LoadBalancers=""),
            "ListServiceSpecificCredentials": tags(ServiceSpecificCredentials=""),
            "ListAccessKeys": tags(AccessKeyMetadata="".join(keys)),
            "ListAttachedUserPolicies": tags(
                AttachedPolicies="".join(tags(member=tags(PolicyArn=arn)) for arn in iam["policies"])
            ),
        }.get(action, "")
        is_ec2 = asked["Version"] == "2016-11-15"
        return tags(**{f"{action}Response": body if is_ec2 else tags(**{f"{action}Result": body})})

    def _instances(self):
        for id, instance in self.known["instances"].items():
            stopped = instance["stopped"].replace("T", " ").replace("Z", " GMT")
            fields = tags(
                instanceId=id,
                instanceType=instance["type"],
                instanceState=tags(name=instance["state"]),
                launchTime=instance["launched"],
                placement=tags(availabilityZone="us-east-1a"),
                reason=f"User initiated ({stopped})" if stopped else "",
            )
            yield tags(item=fields)

    def _series(self, query, asked):
        stat = query["MetricStat"]
        points = self.known["bedrock"]["metrics"][stat["Metric"]["MetricName"]]
        times = [at for at in points if asked["StartTime"] <= seconds(at) < asked["EndTime"]]
        starts = [seconds(at) // stat["Period"] * stat["Period"] for at in times]
        return {"Id": query["Id"], "Timestamps": starts, "Values": [points[at] for at in times]}

    def _buckets(self, usage, since, until, query):
        width, rows = WIDTHS[query["bucket_width"]], {}
        for at, row in usage.items():
            rows.setdefault(seconds(at) // width * width, []).append(row)
        starts = range(since // width * width, until or self.now + 1, width)
        return [(start, start + width, rows.get(start, [])) for start in starts]


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        answer = self.answer(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        status, answer = (answer, {"error": "refused"}) if isinstance(answer, int) else (200, answer)
        body = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response_only(status)  # With no Date, which would show the real time.
        self.send_header("Content-Type", "text/plain" if isinstance(answer, str) else "application/json")
        self.send_header("Content-Length", str(len(body)))
        with suppress(ConnectionError):  # The daemon gets killed.
            self.end_headers()
            self.wfile.write(body)

    def answer(self, sent):
        """A dict for JSON, a string for text, or the status of an error."""
        url, providers = urlsplit(self.path), self.server
        if target := self.headers["X-Amz-Target"]:
            return providers.aws_json(target.rpartition(".")[2], json.loads(sent))
        if url.path == "/":
            return providers.aws_query(dict(parse_qsl(sent)))
        if url.path == "/inference-profiles":
            return providers.inference_profiles()
        service, path = re.fullmatch(r"/(\w+)/(.*)", url.path).groups()
        return getattr(providers, service)(self.command, path, dict(parse_qsl(url.query)), json.loads(sent or "null"))

    do_GET = do_POST = do_PATCH = serve
