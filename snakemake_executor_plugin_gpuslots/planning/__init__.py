"""Pure: the queue, turns, reservations and placement."""
