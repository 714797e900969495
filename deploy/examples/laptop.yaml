# yaml-language-server: $schema=../config.schema.json
# A laptop with coding agents. Their own logs show each call within a second, and need no key.
# Run it with: spend-watchdog install --user

mode: dry-run  # Change it to enforce once the limits suit you.
update_prices: true  # Download the prices of new models while running.

sources:  # Keep only those that you have: a missing folder is a blind source.
  claude-code:
    type: claude-code
  codex:
    type: codex

targets:
  claude:
    type: process
    name: claude
    action: pause  # No work is lost, and `resume` lets it carry on.
  codex:
    type: process
    name: codex
    action: pause

alerts:
  phone:
    type: apprise
    url: ${NTFY_URL}  # Such as ntfys://ntfy.example.com/a-topic

rules:  # At API prices, also on a subscription.
  burst:
    sources: [claude-code, codex]
    spend: $30
    within: 10m
    stop: [claude, codex]
  daily:
    sources: [claude-code, codex]
    spend: $150
    per: day
    auto_resume: true
    stop: [claude, codex]
  monthly:  # Stops nothing: it warns on the way, and alerts at the limit.
    sources: [claude-code, codex]
    spend: $1,500
    per: month
