"""Pure: the few values that all other folders pass around."""
