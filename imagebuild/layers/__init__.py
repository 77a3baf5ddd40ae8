"""Turns wheels into layers, caches them, and moves them into and out of an engine."""
