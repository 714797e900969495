# Guards the namespace "agents". docs/guides/containers.md takes you through it.
image: registry.example.com/spend-watchdog:0.2.0
secret: spend-watchdog
ports: {otlp: 4318}

config:
  mode: dry-run  # Change it to enforce once the limits suit you.
  sources:
    team: {type: otlp, listen: "0.0.0.0:4318", token: "${OTLP_TOKEN}"}
  targets:
    agents:
      type: kubernetes
      namespace: agents
      labels: {spend-watchdog: guarded}
      narrow_by: app  # Under `each: service`, only the pods whose label `app` is that service are stopped.
  alerts:
    slack: {type: slack, webhook_url: "${SLACK_WEBHOOK_URL}"}
  rules:
    burst: {sources: [team], each: service, spend: $50, within: 10m, stop: [agents]}
    daily: {sources: [team], spend: $200, per: day, stop: [agents]}
