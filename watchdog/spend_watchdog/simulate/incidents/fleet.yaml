# Reported: the stacks, the instance type, and $6,531.30 in 24 hours. The pace and the price are chosen to fit.
description: A stack of five m8g.12xlarge is launched every 30 minutes for a day (a reconstruction)
provider: ec2
labels: {instance_type: m8g.12xlarge, service: Amazon Elastic Compute Cloud - Compute}
phases:
  - {rate: $11.107653/h, for: 24h, instances: 5, again_every: 30m}
