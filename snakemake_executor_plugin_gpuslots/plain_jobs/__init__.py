"""Jobs that are plain commands: a batch, and the queue of submitted jobs."""
