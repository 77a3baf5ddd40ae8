"""A project's files and packages, read as its own tools read them."""
