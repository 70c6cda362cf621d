"""The machine: NVML, the ledger, processes and the history file. Private."""
