"""Pure: how long jobs take, how much memory they need, how well they share, and the time left."""
