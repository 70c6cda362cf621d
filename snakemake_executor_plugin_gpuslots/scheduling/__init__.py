"""Pure: the queue, the order of jobs, turns, placement and estimates."""
