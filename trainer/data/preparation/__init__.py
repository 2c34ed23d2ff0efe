"""From a job's files to shards, evaluation rows and the sample."""
