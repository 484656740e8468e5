"""Data sets, and features of images."""
