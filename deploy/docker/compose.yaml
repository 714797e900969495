# The watchdog beside an agent. docs/guides/containers.md takes you through it.
name: agents

services:
  watchdog:
    image: spend-watchdog
    build: ../..
    container_name: spend-watchdog
    restart: always
    init: true
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Docker's socket is as good as root on the host. Never give it to the agent.
    group_add: ["${DOCKER_GID:?set it to the output of: stat -c %g /var/run/docker.sock}"]
    environment:
      SPEND_WATCHDOG_COMMAND_PREFIX: docker exec spend-watchdog
    secrets: [SLACK_WEBHOOK_URL]
    tmpfs: [/tmp]
    volumes:
      # The folder, not the file: an editor replaces the file, and a mounted one would stay as it was.
      - ./config:/etc/spend-watchdog:ro
      - state:/var/lib/spend-watchdog
      - /var/run/docker.sock:/var/run/docker.sock
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:9464/healthz')"]
      interval: 10s
      start_period: 30s

  agent:  # Put yours here. It needs the label, and the base URL.
    image: busybox
    command: [sleep, "86400"]
    restart: always
    labels:
      spend-watchdog: guarded
    environment:
      OPENAI_BASE_URL: http://watchdog:4141/v1

secrets:
  SLACK_WEBHOOK_URL:
    file: ./secrets/SLACK_WEBHOOK_URL

volumes:
  state:
