"""All of Ray: starting or joining a cluster, and running data pipelines and workers on it."""
