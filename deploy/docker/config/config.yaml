# yaml-language-server: $schema=../../config.schema.json
mode: dry-run  # Change it to enforce once the limits suit you.
hostname: agents
metrics: 127.0.0.1:9464  # For the health check.

sources:
  gateway:
    type: gateway
    listen: 0.0.0.0:4141  # Only the project's own containers reach it, since the port is not published.

targets:
  agents:
    type: docker
    labels: {spend-watchdog: guarded}

alerts:
  team:
    type: slack
    webhook_url: ${SLACK_WEBHOOK_URL}

rules:
  burst: {sources: [gateway], spend: $50, within: 10m, stop: [agents]}
  daily: {sources: [gateway], spend: $200, per: day, stop: [agents]}
