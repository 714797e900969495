# yaml-language-server: $schema=file://<<root>>/deploy/config.schema.json
# A ${NAME} is read from the file credentials/NAME beside this one, or from the environment.

mode: dry-run  # Alerts, but stops nothing. Change it to enforce once the limits suit you.

sources:
  claude-code:  # Its own logs, at API prices, also on a subscription.
    type: claude-code
    path: [<<root>>/home/.claude]
  codex:  # Its own logs, at API prices, also on a subscription.
    type: codex
    path: [<<root>>/home/.codex]
  openai:  # What the provider itself reports.
    type: openai
    admin_key: ${OPENAI_ADMIN_KEY}
  anthropic:  # What the provider itself reports.
    type: anthropic
    admin_key: ${ANTHROPIC_ADMIN_KEY}
  openrouter:  # What the provider itself reports.
    type: openrouter
    api_key: ${OPENROUTER_API_KEY}
  litellm:  # The spend of each of the proxy's keys.
    type: litellm
    base_url: http://localhost:4000
    api_key: ${LITELLM_MASTER_KEY}
  ec2:  # The list price of what runs, in every region.
    type: aws-ec2

targets:
  claude:
    type: process
    name: claude
    user: root
    action: pause  # Loses no work. Or: kill.
  codex:
    type: process
    name: codex
    user: root
    action: pause  # Loses no work. Or: kill.
  # instances:  # Choose them by tag, and add this to the stop list of each rule on ec2.
  #   type: ec2
  #   tags: {owner: agent}

alerts:
  # team:
  #   type: slack
  #   webhook_url: ${SLACK_WEBHOOK_URL}
  # phone:
  #   type: sms  # Or call, which rings until you acknowledge it.
  #   account_sid: ${TWILIO_ACCOUNT_SID}
  #   auth_token: ${TWILIO_AUTH_TOKEN}
  #   from: +12025550100
  #   to: +12025550123

rules:  # These limits are guesses. Set each well above your usual spend.
  burst: {sources: [claude-code, codex], spend: $50, within: 10m, stop: [claude, codex]}
  daily: {sources: [claude-code, codex], spend: $200, per: day, stop: [claude, codex]}
  monthly: {sources: [claude-code, codex], spend: $2000, per: month, stop: [claude, codex]}
  # These have rules of their own, since one rule must never see a call twice.
  # The next three only alert, until you give them a target: stop: [NAME]
  api-burst: {sources: [openai, anthropic, openrouter], spend: $50, within: 10m}
  api-daily: {sources: [openai, anthropic, openrouter], spend: $200, per: day}
  api-monthly: {sources: [openai, anthropic, openrouter], spend: $2000, per: month}
  # The next three only alert, until you give them a target: stop: [NAME]
  litellm-burst: {sources: [litellm], spend: $50, within: 10m}
  litellm-daily: {sources: [litellm], spend: $200, per: day}
  litellm-monthly: {sources: [litellm], spend: $2000, per: month}
  # The next three only alert, until you give them a target: stop: [NAME]
  aws-burst: {sources: [ec2], rate: $20/h}
  aws-daily: {sources: [ec2], spend: $200, per: day}
  aws-monthly: {sources: [ec2], spend: $2000, per: month}
