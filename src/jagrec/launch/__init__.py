"""Start the ranks of a job, on this host or on several."""
