"""The life cycle of any Estimator: every run ends, with exactly one model."""
