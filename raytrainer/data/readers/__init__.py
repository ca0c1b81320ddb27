"""Turns files of each format into documents, a little at a time."""
