"""Estimates jobs' time and memory, how well they share, and the time left. Nothing here does any I/O."""
