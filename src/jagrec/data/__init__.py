"""From files and data frames to batches: readers -> typed columns -> features -> batches."""
