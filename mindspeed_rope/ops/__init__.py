"""The operations: their public functions, specs and torch references."""
