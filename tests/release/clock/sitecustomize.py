"""Python runs this as the product starts. Under libfaketime 0.9.10, its own `time.sleep` fails with EINVAL."""

import select
import time

time.sleep = lambda seconds: select.select([], [], [], seconds)
