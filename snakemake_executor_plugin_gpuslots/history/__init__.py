"""The history file, and the report's figures and page."""
