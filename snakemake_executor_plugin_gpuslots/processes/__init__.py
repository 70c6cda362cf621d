"""Runs a job's processes under a supervisor, gives them their environment, and tells why they failed."""
