"""One round: read the machine and the ledger, plan, and claim."""
