"""The checks behind `raytrainer doctor`."""
