"""The proxy of `exec`, with real clients and TLS servers on loopback."""

import os
import socket
import subprocess
import sys
from base64 import b64encode
from contextlib import closing
from pathlib import Path
from threading import Thread
from urllib.parse import urlsplit

import pytest
from websockets.sync.server import serve

from spend_watchdog.exec.authority import make_authority
from spend_watchdog.exec.hosts import Host
from tests.exec import servers
from tests.support.host import PROGRAM

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_environment")]

CLIENT = """
import base64, http.client, json, os, urllib.parse, urllib.request
def connect(port):
    url = urllib.parse.urlsplit(os.environ["HTTPS_PROXY"])
    connection = http.client.HTTPSConnection(url.hostname, url.port)
    credentials = base64.b64encode(f"exec:{url.password}".encode()).decode()
    connection.set_tunnel("localhost", port, {"Proxy-Authorization": f"Basic {credentials}"})
    connection.connect()
    return connection
def post(origin, path="/v1/chat/completions"):
    body = {"model": "gpt-4-turbo", "max_tokens": 1500, "messages": [{"role": "user", "content": "secret"}]}
    return urllib.request.urlopen(origin + path, json.dumps(body).encode()).read()
"""


@pytest.fixture
def llm(run, site):
    """The site as a provider that the user trusts, by its host and port."""
    run.env["SSL_CERT_FILE"] = str(site.authority)
    return f"localhost:{site.port}"


def python(code):
    return [sys.executable, "-c", CLIENT + code]


def test_an_agent_with_its_providers_url_in_its_code_is_held_whatever_no_proxy_says(run, site, llm):
    run.env["NO_PROXY"] = "*"
    assert run(f"--spend 5 --host {llm}", python(f"while True: post('https://{llm}')")) == 3
    assert site.seen == ["/v1/chat/completions"] * 5
    assert "spent $4.2" in run.err


def test_a_provider_that_is_not_metered_is_named_while_the_command_still_runs(run, site, llm):
    code = f"(provider := connect({site.port})).request('POST', '/v1/messages', bytes(60_000)); input()"
    process = run.start("--spend 5", python(code), stdin=subprocess.PIPE)
    assert f"sending data to {llm}. If that is its provider, it is not held" in process.stderr.readline()
    summary = process.communicate("\n", timeout=60)[1]
    assert "no call came through" in summary
    assert "name it with --host" in summary


def test_bad_requests_are_refused_and_nothing_that_was_decrypted_is_written_or_shown(run, site, llm, tmp_path):
    code = f"""
import gzip, pathlib, urllib.error
post("https://{llm}")
bomb = urllib.request.Request("https://{llm}/v1/chat/completions", gzip.compress(bytes(2**20)) * 2000)
bomb.add_header("Content-Encoding", "gzip")
try:
    urllib.request.urlopen(bomb)
except urllib.error.HTTPError as error:
    print(error.code)
connection = connect({site.port})
connection.send(b"POST /v1/messages?key=secret HTTP/1.1\\r\\nAuthorization Bearer secret\\r\\n\\r\\n")
print(connection.sock.recv(99).split()[1].decode())
files = [file for name in ("HOME", "TMPDIR") for file in pathlib.Path(os.environ[name]).rglob("*") if file.is_file()]
print([file for file in files if b"secret" in file.read_bytes()])
"""
    (tmp_path / "tmp").mkdir()
    run.env["TMPDIR"] = str(tmp_path / "tmp")
    assert run(f"--spend 5 --host {llm}", python(code)) == 0, run.err
    assert run.out.split() == ["413", "400", "[]"]
    assert "secret" not in run.err
    assert len(site.seen) == 1


def test_without_interception_only_the_base_urls_are_set(run):
    assert run("--spend 5 --no-intercept", ["env"]) == 0
    added = {line.partition("=")[0] for line in run.out.splitlines()} - {*os.environ, *run.env, "TEST_OWNER"}
    assert added <= {"LC_CTYPE", "__CF_USER_TEXT_ENCODING"}
    assert f"OPENAI_BASE_URL={run.env['OPENAI_BASE_URL']}" not in run.out


def test_an_exec_inside_another_is_counted_by_both(run, site, llm):
    inner = [*PROGRAM, "exec", "--spend", "5", "--host", "llm.test", "--", *python("post('https://llm.test')")]
    with closing(servers.company_proxy(site)) as proxy:
        run.env["HTTPS_PROXY"] = f"http://127.0.0.1:{proxy.port}"
        assert run("--spend 5 --host llm.test", inner) == 0
    assert (len(site.seen), run.err.count("on 1 call")) == (1, 2)


def test_the_users_own_proxy_and_certificates_serve_metered_and_tunnelled_hosts(run, site):
    with closing(servers.company_proxy(site)) as proxy:
        run.env["HTTPS_PROXY"] = f"http://ann:p%40ss@127.0.0.1:{proxy.port}"
        run.env["REQUESTS_CA_BUNDLE"] = str(site.authority)
        code = "import requests; requests.get('https://files.test/').raise_for_status(); post('https://llm.test')"
        assert run("--spend 5 --host llm.test", python(code)) == 0, run.err
    credentials = f"Basic {b64encode(b'ann:p@ss').decode()}"
    assert proxy.seen == [("files.test:443", credentials), ("llm.test:443", credentials)]
    assert "on 1 call" in run.err


def test_an_upstream_that_the_user_does_not_trust_is_sent_nothing(run, site):
    assert run(f"--spend 5 --host localhost:{site.port}", python(f"post('https://localhost:{site.port}')")) == 1
    assert "502" in run.err
    assert run.err.endswith("Calls that fail are not counted\n")
    assert site.seen == []


def test_a_client_that_refuses_the_certificate_is_told_why_and_what_to_do(run, site, llm):
    code = f"import requests; requests.post('https://{llm}/v1/chat/completions', verify={str(site.authority)!r})"
    assert run(f"--spend 5 --host {llm}", python(code)) == 1
    assert f"a client refused the certificate with which exec meters {llm}" in run.err
    assert "--no-intercept" in run.err


def ask(url, request):
    with socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=30) as connection:
        connection.sendall(request.encode())
        return connection.recv(4096).decode()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the password is enough")
def test_another_process_cannot_use_the_proxy_even_with_its_password_and_nothing_is_left_behind(run, site):
    shell = 'echo "$HTTPS_PROXY" "$SSL_CERT_FILE"; cat'
    process = run.start("--spend 5", ["sh", "-c", shell], stdin=subprocess.PIPE)
    url, certificates = process.stdout.readline().split()
    password = b64encode(f"exec:{urlsplit(url).password}".encode()).decode()
    connect = f"CONNECT localhost:{site.port} HTTP/1.1\r\nProxy-Authorization: Basic {password}\r\n\r\n"
    assert ask(url, connect).startswith("HTTP/1.1 403")
    assert ask(url, "nonsense\r\n\r\n").startswith("HTTP/1.1 400")
    assert "only the command's own processes" in process.communicate(timeout=60)[1]
    assert not Path(certificates).parent.exists()


def test_a_caller_that_cannot_be_traced_needs_the_password(run, site):
    # A connection from an IPv6 socket is not where the proxy looks for its process.
    code = f"""
import socket
url = urllib.parse.urlsplit(os.environ["HTTPS_PROXY"])
for password in ("wrong", url.password):
    with socket.create_connection(("::ffff:127.0.0.1", url.port)) as proxy:
        header = b"Proxy-Authorization: Basic " + base64.b64encode(f"exec:{{password}}".encode())
        proxy.sendall(b"CONNECT localhost:{site.port} HTTP/1.1\\r\\n%s\\r\\n\\r\\n" % header)
        print(proxy.recv(99).split()[1].decode())
"""
    assert run("--spend 5", python(code)) == 0, run.err
    assert run.out.split() == ["407", "200"]


def test_the_proxy_does_not_see_inside_a_connection_to_another_host(run, site, llm):
    code = f"print(connect({site.port}).sock.getpeercert(binary_form=True).hex())"
    assert run("--spend 5 --host llm.test", python(code)) == 0, run.err
    assert bytes.fromhex(run.out) == site.certificate


def test_large_websocket_frames_pass_over_tls(run, tmp_path):
    def count(connection):
        for frame in connection:
            connection.send(str(len(frame)))

    authority = make_authority([Host("localhost")], tmp_path)
    (tmp_path / "trusted.pem").write_bytes(authority.certificate)
    run.env["SSL_CERT_FILE"] = str(tmp_path / "trusted.pem")
    with serve(count, "127.0.0.1", 0, ssl=authority.server, max_size=None) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        llm = f"localhost:{server.socket.getsockname()[1]}"
        code = f"""
import asyncio, aiohttp
async def talk():
    async with aiohttp.ClientSession(proxy=os.environ["HTTPS_PROXY"]) as session:
        async with session.ws_connect("wss://{llm}/v1/realtime") as connection:
            for size in (3_000_000, 1, 3_000_000):
                await connection.send_bytes(bytes(size))
            print([await connection.receive_json() for _ in range(3)])
asyncio.run(talk())
"""
        assert run(f"--calls 5 --host {llm}", python(code)) == 0
    assert run.out == "[3000000, 1, 3000000]\n"
