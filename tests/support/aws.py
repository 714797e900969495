"""AWS on loopback: a moto server, behind a front that stands in for what moto lacks or gets wrong.

from tests.support.aws import aws  # The fixture. Without pytest: with closing(Aws()) as aws, and aws.environment.

aws.launch(5, "m8g.12xlarge", "ap-southeast-1", owner="agent")  # aws-ec2 and ec2
aws.tokens(SONNET, InputTokenCount=1_000_000)                   # aws-bedrock
aws.bill("2026-03-10", "Amazon S3", "32")                       # aws-cost-explorer
aws.user("agent")                                               # aws-identity
aws.refuse("ec2:DescribeInstances", "UnauthorizedOperation", region="eu-west-1")
"""

import atexit
import json
import os
import re
import socket
import subprocess
import sys
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from http.client import HTTPConnection
from threading import Event, Lock
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode

import pytest

from spend_watchdog.demo.loopback import Loopback, Request, Response
from tests.support.host import eventually

ACCOUNT = "123456789012"
HOME, FAR = "us-east-1", "ap-southeast-1"
SONNET = "anthropic.claude-sonnet-4-5-20250929-v1:0"
PRICES = {"t3.micro": "0.0104", "m5.large": "0.096", "m8g.12xlarge": "2.15424", "g5.12xlarge": "5.672"}
_IAM_PREFIXES = {"monitoring": "cloudwatch"}


@cache
def moto_port():
    """One server for the whole run: it takes seconds to start."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = subprocess.Popen(
        [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)],
        env={"MOTO_EC2_LOAD_DEFAULT_AMIS": "false", "AWS_EC2_METADATA_DISABLED": "true", "HOME": os.devnull},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    atexit.register(server.kill)

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    eventually(listens, 90)
    return port


@cache
def _session():
    import boto3

    return boto3.Session("testing", "testing")


@cache
def _client(service, region):
    return _session().client(service, region, endpoint_url=f"http://127.0.0.1:{moto_port()}")


class Call(NamedTuple):
    action: str  # As IAM names it.
    region: str
    key: str  # The access key that signed it.
    params: dict
    request: Request

    def values(self, name):
        """A list parameter of the query protocols: InstanceId.1, InstanceId.2 and so on."""
        return [value for key, value in self.params.items() if re.fullmatch(rf"{name}\.(member\.)?\d+", key)]

    def xml(self, body):
        name = self.action.partition(":")[2]
        body = body if self.action.startswith("ec2:") else f"<{name}Result>{body}</{name}Result>"
        return Response(f"<{name}Response>{body}</{name}Response>".encode())

    def error(self, code, message="refused by the stand-in", status=400):
        error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        if self.action.startswith("ec2:"):
            return Response(f"<Response><Errors>{error}</Errors></Response>".encode(), status)
        if "Action" in self.params:
            return Response(f"<ErrorResponse>{error}</ErrorResponse>".encode(), status)
        return Response({"__type": code, "message": message}, status, {"x-amzn-errortype": code})


def parse(request):
    key, _, region, service = re.search(r"Credential=(\S+?)/aws4", request.headers["Authorization"])[1].split("/")
    if target := request.headers["X-Amz-Target"]:
        name, params = target.rpartition(".")[2], json.loads(request.body)
    elif request.path == "/inference-profiles":
        name, params = "ListInferenceProfiles", request.query
    else:
        params = dict(parse_qsl(request.body.decode()))
        name = params["Action"]
    return Call(f"{_IAM_PREFIXES.get(service, service)}:{name}", region, key, params, request)


def regions_xml(regions):
    return "<regionInfo>" + "".join(f"<item><regionName>{r}</regionName></item>" for r in regions) + "</regionInfo>"


def products(call, prices):
    """The Pricing API's answer, with the $0.00 product that a careless reader picks."""
    kind = next(f["Value"] for f in call.params["Filters"] if f["Field"] == "instanceType")
    listings = [
        {
            "product": {"attributes": {"instanceType": kind}},
            "terms": {"OnDemand": {"a": {"priceDimensions": {"b": {"pricePerUnit": {"USD": usd}}}}}},
        }
        for usd in (["0.0000000000", prices[kind]] if kind in prices else [])
    ]
    return Response({"PriceList": [json.dumps(listing) for listing in listings]})


class Aws:
    def __init__(self):
        self.regions = [HOME, FAR]
        self.prices = dict(PRICES)
        self.lines = {}  # Of the bill: by day, service, account and record type.
        self.groups_a_page = 100
        self.profiles = {}  # Application inference profiles, to their model.
        self.bedrock_keys = {}  # By user: id to status.
        self.calls = []  # Those that the product made.
        self._stubs = []
        self._closed = Event()
        self._lock, self._wiped = Lock(), False
        self.on("ec2:DescribeRegions", lambda call: call.xml(regions_xml(self.regions)))
        self.on("pricing:GetProducts", lambda call: products(call, self.prices))
        self.on("ce:GetCostAndUsage", self._cost_and_usage)
        self.on("bedrock:ListInferenceProfiles", self._inference_profiles)
        self.on("iam:ListServiceSpecificCredentials", self._list_bedrock_keys)
        self.on("iam:UpdateServiceSpecificCredential", self._update_bedrock_key)
        self._front = Loopback(self._answer)
        self.environment = {
            "AWS_ENDPOINT_URL": self._front.url,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def close(self):
        self._closed.set()
        self._front.close()

    def client(self, service, region=HOME):
        """Straight to moto: no stub applies, and nothing is recorded."""
        self._wipe_moto()
        return _client(service, region)

    def on(self, action, answer, region=None):
        """`answer` takes a Call, and gives None to pass it on. "*" is any action. Returns what removes the stub."""
        stub = action, region, answer
        self._stubs.insert(0, stub)
        return lambda: self._stubs.remove(stub)

    def refuse(self, action, code, message="refused by the stand-in", region=None, naming=None):
        """With `naming`, only calls that have it among their parameters."""

        def answer(call):
            return call.error(code, message) if naming is None or naming in call.params.values() else None

        return self.on(action, answer, region)

    def hang(self, action, region=None):
        """Drip an answer that never ends, which no read timeout catches."""

        def drip():
            while not self._closed.wait(0.2):
                yield b" "

        return self.on(action, lambda call: Response(drip()), region)

    def rewrite(self, action, pattern, replacement):
        """Edit moto's answer."""

        def answer(call):
            body, status, headers = self.moto(call)
            return Response(re.sub(pattern, replacement, body.decode(), flags=re.S).encode(), status, headers)

        return self.on(action, answer)

    def made(self, action):
        return [call for call in self.calls if call.action == action]

    def moto(self, call):
        self._wipe_moto()
        request = call.request
        path = request.path + (f"?{urlencode(request.query, doseq=True)}" if request.query else "")
        return self._to_moto(request.method, path, request.body, dict(request.headers))

    def launch(self, count=1, kind="m5.large", region=HOME, options=(), **tags):
        options = dict(options, InstanceType=kind, ImageId="ami-12345678", MinCount=count, MaxCount=count)
        if tags:
            pairs = [{"Key": key, "Value": value} for key, value in tags.items()]
            options["TagSpecifications"] = [{"ResourceType": "instance", "Tags": pairs}]
        return [found["InstanceId"] for found in self.client("ec2", region).run_instances(**options)["Instances"]]

    def states(self, region=HOME):
        reservations = self.client("ec2", region).describe_instances()["Reservations"]
        return {i["InstanceId"]: i["State"]["Name"] for reservation in reservations for i in reservation["Instances"]}

    def running(self, region=HOME):
        return {id for id, state in self.states(region).items() if state == "running"}

    def bill(self, day, service, usd, account=ACCOUNT, kind="Usage"):
        self.lines[day, service, account, kind] = usd

    def tokens(self, model, at=None, region=HOME, namespace="AWS/Bedrock", dimensions=None, **counts):
        dimensions = {"ModelId": model} if dimensions is None else dimensions
        shared = {
            "Dimensions": [{"Name": name, "Value": value} for name, value in dimensions.items()],
            "Timestamp": datetime.fromtimestamp(at, UTC) if at else datetime.now(UTC),
        }
        data = [{"MetricName": name, "Value": value, **shared} for name, value in counts.items()]
        self.client("cloudwatch", region).put_metric_data(Namespace=namespace, MetricData=data)

    def user(self, name, keys=1):
        """Give the ids of its access keys."""
        iam = self.client("iam")
        iam.create_user(UserName=name)
        return [iam.create_access_key(UserName=name)["AccessKey"]["AccessKeyId"] for _ in range(keys)]

    def role(self, name):
        return self.client("iam").create_role(RoleName=name, AssumeRolePolicyDocument="{}")["Role"]["Arn"]

    def keys(self, user):
        found = self.client("iam").list_access_keys(UserName=user)["AccessKeyMetadata"]
        return {key["AccessKeyId"]: key["Status"] for key in found}

    def policies(self, user=None, role=None):
        iam = self.client("iam")
        found = (
            iam.list_attached_user_policies(UserName=user) if user else iam.list_attached_role_policies(RoleName=role)
        )
        return [policy["PolicyName"] for policy in found["AttachedPolicies"]]

    def _answer(self, request):
        call = parse(request)
        self.calls.append(call)
        for action, region, answer in list(self._stubs):
            if action in ("*", call.action) and region in (None, call.region) and (response := answer(call)):
                return response
        return self.moto(call)

    def _wipe_moto(self):
        """At its first use, so that a test of stubs alone does not wait for it."""
        with self._lock:
            if not self._wiped:
                self._to_moto("POST", "/moto-api/reset")
                self._wiped = True

    def _to_moto(self, method, path, body=None, headers=None):
        connection = HTTPConnection("127.0.0.1", moto_port(), timeout=100)
        try:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            kept = {k: v for k, v in response.getheaders() if k.lower().startswith(("x-amz", "content-type"))}
            return Response(response.read(), response.status, kept)
        finally:
            connection.close()

    def _cost_and_usage(self, call):
        start, end = (call.params["TimePeriod"][edge] for edge in ("Start", "End"))
        if start >= end:
            return call.error("ValidationException", "Start date (and hour) should be before end date (and hour)")
        left_out = call.params.get("Filter", {}).get("Not", {}).get("Dimensions", {}).get("Values", ())
        totals = Counter()
        for (day, service, account, kind), usd in sorted(self.lines.items()):
            if start <= day < end:
                totals[day, service, account] += 0 if kind in left_out else Decimal(usd)
        first = int(call.params.get("NextPageToken", 0))
        last = first + self.groups_a_page
        results = [
            {
                "TimePeriod": {"Start": day, "End": end},
                "Total": {},
                "Groups": [{"Keys": keys, "Metrics": {"UnblendedCost": {"Amount": str(usd), "Unit": "USD"}}}],
            }
            for (day, *keys), usd in list(totals.items())[first:last]
        ]
        return Response({"ResultsByTime": results} | ({"NextPageToken": str(last)} if last < len(totals) else {}))

    def _inference_profiles(self, call):
        summaries = [
            {"inferenceProfileId": id, "models": [{"modelArn": f"arn:aws:bedrock:{HOME}::foundation-model/{model}"}]}
            for id, model in self.profiles.items()
        ]
        return Response({"inferenceProfileSummaries": summaries})

    def _list_bedrock_keys(self, call):
        members = "".join(
            f"<member><ServiceSpecificCredentialId>{id}</ServiceSpecificCredentialId><Status>{status}</Status>"
            "<ServiceName>bedrock.amazonaws.com</ServiceName></member>"
            for id, status in self.bedrock_keys.get(call.params["UserName"], {}).items()
        )
        return call.xml(f"<ServiceSpecificCredentials>{members}</ServiceSpecificCredentials>")

    def _update_bedrock_key(self, call):
        self.bedrock_keys[call.params["UserName"]][call.params["ServiceSpecificCredentialId"]] = call.params["Status"]
        return call.xml("")


@pytest.fixture
def aws(monkeypatch, tmp_path):
    """The product, in this process or started by it, finds an empty AWS here, and runs on no instance."""
    made = Aws()
    for name, value in made.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("spend_watchdog.clients.aws.metadata.ASSET_TAG", tmp_path / "board_asset_tag")
    yield made
    made.close()
