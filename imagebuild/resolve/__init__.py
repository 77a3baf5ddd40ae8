"""Turns a cell into the files of its image."""
