"""The loop and all that surrounds it, in one process or as one worker of many."""
