# Reported: days 1-2, 5-6 and 9-11, and the total. The other days and the size of a call are chosen to fit.
description: Two agents pass a growing context back and forth for 11 days
call: {spend: $0.50, tokens: 50000}
phases:
  - {spend: $340, for: 2d}
  - {spend: $1260, for: 2d}
  - {spend: $4800, for: 2d}
  - {spend: $18600, for: 2d}
  - {spend: $22000, for: 3d}
