"""Snakemake's side. Private, except for the names that the package exports."""
