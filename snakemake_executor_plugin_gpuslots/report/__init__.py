"""The report: its figures, its advice and its page."""
