"""Plumbing that knows nothing of images: files, locks, tasks, programs and YAML."""
