"""Lease and ticket files, and other tools' locks."""
