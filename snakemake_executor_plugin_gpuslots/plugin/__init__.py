"""This folder is Snakemake's side. It is private, except for the names that the package exports."""
