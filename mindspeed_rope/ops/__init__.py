"""The operations: their checks, autograd, registered operators and choice of back end."""
