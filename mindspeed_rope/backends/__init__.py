"""Kernels and vendor calls. `runtime.backends` lists them, and imports each on first use.

A back end's module has a `plan_<operation>(spec)` for each operation that it serves; see
`runtime.operation`. If its library is missing, importing it raises.
"""
