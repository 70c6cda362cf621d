"""This folder finds and reads the machine's GPUs, with one back end for each kind."""
