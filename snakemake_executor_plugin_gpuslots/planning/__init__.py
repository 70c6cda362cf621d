"""Decides which waiting jobs start, and where. Nothing here reads a clock or does any I/O."""
