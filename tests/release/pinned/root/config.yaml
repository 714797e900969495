state_dir: state
timezone: UTC
metrics: <<metrics>>

prices:  # Fixed here, so that a newer price list changes no figure.
  gpt-4-turbo: {input: 10, output: 30}
  gpt-5.4: {input: 2.50, output: 15, cache_read: 0.25}
  claude-sonnet-4-5: {input: 3, output: 15, cache_read: 0.30, cache_write: 3.75}
  anthropic.claude-sonnet-4-5-20250929-v1:0: {input: 3, output: 15}
  "*": {input: 30, output: 180}

sources:
  log: {type: usage-log, path: logs/usage.jsonl}
  claude: {type: claude-code}
  codex: {type: codex}
  gateway: {type: gateway, listen: "<<gateway>>", upstream: "http://<<providers>>/upstream/v1"}
  openai: {type: openai, admin_key: "${OPENAI_ADMIN_KEY}", base_url: "http://<<providers>>/openai/v1"}
  anthropic: {type: anthropic, admin_key: "${ANTHROPIC_ADMIN_KEY}", base_url: "http://<<providers>>/anthropic"}
  openrouter: {type: openrouter, api_key: "${OPENROUTER_API_KEY}", base_url: "http://<<providers>>/openrouter"}
  litellm: {type: litellm, api_key: "${LITELLM_MASTER_KEY}", base_url: "http://<<providers>>/litellm"}
  ec2: {type: aws-ec2, regions: [us-east-1]}
  bedrock: {type: aws-bedrock, regions: [us-east-1]}
  bill: {type: aws-cost-explorer, every: 1m}  # So that each start reads it again.

targets:
  agent: {type: process, name: <<agent name>>, action: pause}
  unit: {type: systemd, units: [pinned-agent]}
  job:
    type: command
    run: [sh, -c, "echo stop >>commands.txt"]
    undo: [sh, -c, "echo undo >>commands.txt"]
  openai-key: {type: api-key, source: openai, keys: [key_agent]}
  anthropic-key: {type: api-key, source: anthropic, keys: all}
  openrouter-key: {type: api-key, source: openrouter, keys: all}
  litellm-key: {type: api-key, source: litellm, keys: all}
  instances: {type: ec2, all: true, except: [i-0000000000000000a], regions: [us-east-1]}
  identity: {type: aws-identity, users: [agent]}

alerts:
  team: {type: slack, webhook_url: "http://<<providers>>/slack/hook", min_level: critical}

rules:
  burst: {sources: [log], spend: $50, within: 6h, stop: [agent, unit, job]}
  daily: {sources: [log], spend: $10, per: day, stop: [job]}
  coding: {sources: [claude, codex], tokens: 500k, per: month}
  calls: {sources: [gateway], calls: 100, per: day}
  openai: {sources: [openai], spend: $3, within: 7d, each: key, stop: [openai-key]}
  anthropic: {sources: [anthropic], spend: $2, within: 7d, stop: [anthropic-key]}
  routers: {sources: [openrouter, litellm], spend: $15, within: 6h, stop: [openrouter-key, litellm-key]}
  fleet: {sources: [ec2], rate: $5/h, stop: [instances, identity]}
  aws: {sources: [ec2, bedrock], spend: $500, per: month}
  bill: {sources: [bill], spend: $1000, per: month}
