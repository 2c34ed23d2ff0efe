"""Runs a job, locally or in the cloud, and manages its job folder (`--job-dir`)."""
