"""The job folder, a run's steps, tracking, and a cloud replica's duties."""
