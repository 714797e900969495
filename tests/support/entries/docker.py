from spend_watchdog.demo.loopback import Response
from tests.support.containers import DockerStandIn
from tests.support.entries import SECRET, Entry


def entry(bench):
    docker = DockerStandIn()
    labels = [{"team": "ai", "key": SECRET}, {"team": "ai"}, {"team": "ai2"}]
    containers = [docker.run(f"agent-{n}", its, policy="always") for n, its in enumerate(labels)]
    outages = []
    docker.fault = lambda request: outages and Response({"message": "the engine is starting"}, 503)

    def fail():
        outages.append(True)
        return outages.clear

    host = bench.serve(docker).replace("http", "tcp")
    settings = f'host: "{host}", labels: {{team: ai}}, action: pause, every: 1m'
    return Entry(settings, fail, down=lambda: [container.state == "paused" for container in containers])
