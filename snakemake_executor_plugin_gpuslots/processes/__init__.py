"""Running a job: its processes, its environment, and why it failed."""
