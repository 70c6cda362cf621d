"""The settings, from flags and from the machine's file."""
