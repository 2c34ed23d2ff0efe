"""Makes an unedited Estimator faster, without changing what it computes. See docs/speed.md."""
