import pytest

from tests.support import sped_up
from tests.support.host import eventually

pytestmark = pytest.mark.slow


def test_the_fast_loop_run_for_real_loses_what_simulate_predicts_within_one_poll(host):
    host.configure(sped_up.CONFIG.format(url="http://127.0.0.1:1", every=60, agent=host.agent))
    predicted = host.json("simulate")["scenarios"]["fast-loop"]
    calls = sped_up.fast_loop(host)
    eventually(lambda: not host.alive())
    assert [incident["rule"] for incident in host.json()["incidents"]] == [predicted["rule"]]
    assert len(calls) * sped_up.CALL == pytest.approx(predicted["loss"], abs=101.40)
    assert (calls[-1] - calls[0]) * sped_up.SPEED == pytest.approx(predicted["after_seconds"], abs=60)
