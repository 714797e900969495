"""What `exec` makes of the variables that it finds, and of its hosts."""

from pathlib import Path

import certifi
import pytest
from cryptography import x509

from spend_watchdog.core.errors import Refusal
from spend_watchdog.exec.authority import make_authority
from spend_watchdog.exec.environment import base_url, round_users_proxy, through_proxy
from spend_watchdog.exec.hosts import Host, parse_host
from spend_watchdog.exec.plan import PROXY, Flags, config_for
from spend_watchdog.exec.trust import trusting

HOSTS = [Host("api.openai.com"), Host("*.openai.azure.com")]


def planned(**environment):
    """By variable: the upstream, and the value that the command gets."""
    config = config_for(Flags({"spend": 1}, intercept=False), environment, None)
    return {name: (source.base_url, base_url(source, 9)) for name, source in config.sources.items()}


def test_base_urls_that_are_set_become_the_upstreams():
    assert planned(OPENAI_BASE_URL="") == {
        "OPENAI_BASE_URL": ("https://api.openai.com/v1", "http://127.0.0.1:9/v1"),
        "ANTHROPIC_BASE_URL": ("https://api.anthropic.com", "http://127.0.0.1:9"),
    }
    plan = planned(OPENAI_API_BASE="https://llm.example/")
    assert plan["OPENAI_API_BASE"] == plan["OPENAI_BASE_URL"] == ("https://llm.example", "http://127.0.0.1:9")
    assert round_users_proxy({"HTTP_PROXY": "http://p.example", "NO_PROXY": "a"})["no_proxy"] == "a,127.0.0.1"
    with pytest.raises(Refusal, match="ANTHROPIC_BASE_URL is not a URL"):
        planned(ANTHROPIC_BASE_URL="localhost:4000")


@pytest.mark.parametrize("entry", ["*", ".openai.com", "*.OpenAI.com", "api.openai.com:443", "our.openai.azure.com"])
def test_no_proxy_cannot_take_a_metered_host_round_the_proxy(entry):
    variables = through_proxy("http://proxy", HOSTS, {"NO_PROXY": f"corp.example, {entry},10.0.0.0/8"})
    assert variables["no_proxy"] == variables["NO_PROXY"] == "corp.example,10.0.0.0/8,localhost,127.0.0.1"


def test_a_socks_proxy_is_left_in_place_with_a_warning():
    config = config_for(Flags({"spend": 1}), {"ALL_PROXY": "socks5://127.0.0.1:1080"}, None)
    assert PROXY not in config.sources
    assert "SOCKS" in config.cautions[0]


def test_on_a_read_only_disk_the_base_urls_are_still_metered(monkeypatch):
    def no_folder():
        raise FileNotFoundError

    monkeypatch.setattr("tempfile.gettempdir", no_folder)
    config = config_for(Flags({"spend": 1}), {}, None)
    assert list(config.sources) == ["OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"]
    assert "Set TMPDIR" in config.cautions[0]


@pytest.mark.parametrize("typed", ["llm.example:8443", "LLM.example.:8443", "https://llm.example:8443/v1"])
def test_a_host_is_read_as_people_type_it(typed):
    assert parse_host(typed) == Host("llm.example", 8443)


@pytest.mark.parametrize("typed", ["", "a b", "http://llm.example", "llm.example:0", "[::1]", "127.0.0.1:443"])
def test_what_is_no_host_name_is_refused(typed):
    with pytest.raises(ValueError, match="not the name of an HTTPS host"):
        parse_host(typed)


def test_a_wildcard_covers_one_label_on_one_port():
    others = [Host("a.openai.azure.com"), Host("a.b.openai.azure.com"), Host("a.openai.azure.com", 80)]
    assert [HOSTS[1].covers(other) for other in others] == [True, False, False]


def test_the_authority_is_limited_to_its_hosts_and_leaves_no_key_on_the_disk(tmp_path):
    authority = make_authority(HOSTS, tmp_path)
    limit = x509.load_pem_x509_certificate(authority.certificate).extensions.get_extension_for_class(
        x509.NameConstraints
    )
    assert limit.critical
    assert [name.value for name in limit.value.permitted_subtrees] == ["api.openai.com", "openai.azure.com"]
    assert [str(name.value) for name in limit.value.excluded_subtrees] == ["0.0.0.0/0", "::/0"]
    trusting(authority.certificate, {}, tmp_path)
    assert not any(b"PRIVATE KEY" in file.read_bytes() for file in tmp_path.iterdir())


def test_each_list_of_certificates_keeps_what_it_had_once_and_no_key(tmp_path):
    own = tmp_path / "own.crt"
    certificate = b"-----BEGIN CERTIFICATE-----\r\nOWN\r\n-----END CERTIFICATE-----"
    key = b"-----BEGIN PRIVATE KEY-----\nSECRET\n-----END PRIVATE KEY-----\n"
    own.write_bytes(b"\xef\xbb\xbf" + certificate + key + certificate)
    variables = trusting(b"NEW", {"CURL_CA_BUNDLE": str(own), "NODE_EXTRA_CA_CERTS": "missing"}, tmp_path)
    lists = {name: Path(path).read_bytes() for name, path in variables.items()}
    assert set(Path(certifi.where()).read_text().split("-----")[2::4]) <= set(
        lists.pop("SSL_CERT_FILE").decode().split("-----")
    )
    both = certificate + b"\nNEW"
    assert lists == {"NODE_EXTRA_CA_CERTS": b"NEW", "REQUESTS_CA_BUNDLE": both, "CURL_CA_BUNDLE": both}


@pytest.mark.parametrize(
    ("text", "secure", "plain"),
    [
        ('{"env": {"ANTHROPIC_BASE_URL": "https://LLM.example/anthropic"}}', [Host("llm.example")], []),
        ('\ufeff{"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:4000"}}', [], [Host("127.0.0.1", 4000)]),
        ('{"env": {"ANTHROPIC_BASE_URL": "https://10.0.0.1"}}', [], []),
        ('{"env": null}', [], []),
        ("{", [], []),
    ],
)
@pytest.mark.parametrize("file", ["home/.claude/settings.json", ".claude/settings.local.json"])
def test_the_host_of_a_base_url_in_claude_codes_settings_is_metered(tmp_path, monkeypatch, file, text, secure, plain):
    monkeypatch.chdir(tmp_path)
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(text)
    proxy = config_for(Flags({"spend": 1}), {"HOME": str(tmp_path / "home")}, None).sources[PROXY]
    assert (list(proxy.more_hosts), list(proxy.plain_hosts)) == (secure, plain)


def test_the_manual_lists_every_host_that_is_decrypted():
    manual = (Path(__file__).parents[2] / "docs/exec.md").read_text()
    hosts = config_for(Flags({"spend": 1}), {}, None).sources[PROXY].hosts()
    assert [host for host in hosts if f"`{host}`" not in manual] == []
