# Guards the namespace "agents". docs/guides/containers.md takes you through it.
image: registry.example.com/spend-watchdog:0.1.0
secret: spend-watchdog
ports: {gateway: 4141}

config:
  mode: dry-run  # Change it to enforce once the limits suit you.
  sources:
    gateway: {type: gateway, listen: "0.0.0.0:4141"}
  targets:
    agents:
      type: kubernetes
      namespace: agents
      labels: {spend-watchdog: guarded}
  alerts:
    team: {type: slack, webhook_url: "${SLACK_WEBHOOK_URL}"}
  rules:
    burst: {sources: [gateway], spend: $50, within: 10m, stop: [agents]}
    daily: {sources: [gateway], spend: $200, per: day, stop: [agents]}
