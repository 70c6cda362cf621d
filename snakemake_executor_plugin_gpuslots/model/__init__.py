"""The values that all other folders pass around. Nothing here reads a clock or does any I/O."""
