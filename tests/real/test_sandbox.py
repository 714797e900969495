"""The other tests here stop processes by name, which is safe only while this holds."""

LOOK_AROUND = """
import os, psutil
print(sorted(process.name() for process in psutil.process_iter()))
print([name for name, interface in psutil.net_if_stats().items() if interface.isup])
print(os.getenv("SECRET"))
"""


def test_a_sandbox_sees_no_outside_process_network_or_variable(monkeypatch, request):
    monkeypatch.setenv("SECRET", "dummy")
    sandbox = request.getfixturevalue("sandbox")
    processes, interfaces, secret = sandbox.run("python", "-c", LOOK_AROUND).splitlines()
    assert processes == "['bash', 'cat', 'python', 'sh']"
    assert interfaces == "['lo']"
    assert secret == "None"
