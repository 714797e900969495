# yaml-language-server: $schema=../config.schema.json
# An AWS account in which an agent may launch instances and call Bedrock.
# docs/aws.md has the role that the watchdog needs.

mode: dry-run  # Change it to enforce once the limits suit you.

sources:
  ec2:  # The price of what runs now, in every enabled region.
    type: aws-ec2
  bedrock:
    type: aws-bedrock
    regions: [us-east-1, us-west-2]
  bill:  # Every service, but hours late. AWS charges a cent for each request.
    type: aws-cost-explorer

targets:
  instances:  # An agent may not tag what it launches, so take all but those that you tagged.
    type: ec2
    all: true
    except_tags: {keep: "true"}
  agent-role:  # So that it launches no more.
    type: aws-identity
    roles: [agent]

alerts:
  team:
    type: slack
    webhook_url: ${SLACK_WEBHOOK_URL}

rules:
  fleet:
    sources: [ec2]
    rate: $20/h
    stop: [instances, agent-role]
  burst:
    sources: [bedrock]
    spend: $50
    within: 10m
    stop: [agent-role]
  daily:
    sources: [ec2, bedrock]
    spend: $300
    per: day
    stop: [instances, agent-role]
  monthly:  # The bill holds the other two, so it has a rule to itself.
    sources: [bill]
    spend: $3,000
    per: month
    stop: [instances, agent-role]
