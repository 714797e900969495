# Made up. A call reads 150,000 tokens from the cache at $0.50 a million, adds 1,200 at $6.25 and writes 700 at $25.
description: A coding agent with a cached context makes a $0.10 call every 6 s, all night
call: {spend: $0.10, tokens: 151900}
phases:
  - {rate: $60/h, for: 10h}
