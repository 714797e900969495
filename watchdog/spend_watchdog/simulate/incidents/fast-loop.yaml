description: Four workers each make a $0.845 call every 2 s, for 58 minutes
labels: {model: gpt-4-turbo}
call: {spend: $0.845, tokens: 81500}
repeats: true
phases:
  - {rate: $101.40/min, for: 58m}
