"""From a user's files to shards, and from shards to the windows of batch k."""
