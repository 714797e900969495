# yaml-language-server: $schema=../config.schema.json
# A server whose agents run as units and use API keys.
# Run it with: sudo spend-watchdog install -c server.yaml

mode: dry-run  # Change it to enforce once the limits suit you.

sources:
  log:  # Fast, but only as honest as the agent that writes it.
    type: usage-log
    path: /var/log/agents/*.jsonl
  openai:  # Minutes late, but sees every call.
    type: openai
    admin_key: ${OPENAI_ADMIN_KEY}
  anthropic:
    type: anthropic
    admin_key: ${ANTHROPIC_ADMIN_KEY}

targets:
  agents:
    type: systemd
    units: [research-agent.service, worker@*.service]
  anthropic-key:  # Stops the spend wherever the key has got to.
    type: api-key
    source: anthropic
    keys: [apikey_01ExampleAgentKey]

alerts:
  team:
    type: slack
    webhook_url: ${SLACK_WEBHOOK_URL}
  on-call:
    type: call
    account_sid: ${TWILIO_ACCOUNT_SID}
    auth_token: ${TWILIO_AUTH_TOKEN}
    from: +12025550100
    to: +12025550123

rules:  # The log and the providers see the same calls, so no rule adds them up.
  burst:
    sources: [log]
    spend: $50
    within: 10m
    stop: [agents]
  daily:
    sources: [openai, anthropic]
    spend: $300
    per: day
    stop: [agents, anthropic-key]
  monthly:
    sources: [openai, anthropic]
    spend: $3,000
    per: month
    stop: [agents, anthropic-key]
