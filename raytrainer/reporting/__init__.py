"""Run folders in, a page out."""
