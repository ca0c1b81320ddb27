"""What a sweep tries, how it ranks its trials, and its folder. Knows nothing of Ray."""
