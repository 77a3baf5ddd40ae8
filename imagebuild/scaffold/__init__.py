"""What `init` writes: a first matrix, and the CI files."""
