"""Runs the probe in a container, and judges what it found."""
