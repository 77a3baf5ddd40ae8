"""Finding, listing and comparing images."""
