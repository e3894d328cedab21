"""Plans as plain data, and the planner. Nothing here needs a device or a process group."""
