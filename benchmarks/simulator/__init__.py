"""Drives the product's own scheduling code on a simulated clock."""
