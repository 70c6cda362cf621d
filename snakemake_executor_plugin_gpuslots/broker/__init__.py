"""Gets a run its GPUs and its RAM. Each round reads the machine and the ledger, plans, and claims."""
