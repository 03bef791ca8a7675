"""The Jacobian lens, and the audit, gate and mixed-precision search that are built on it."""
