"""What several sources share: time buckets, running totals, and following log files."""
