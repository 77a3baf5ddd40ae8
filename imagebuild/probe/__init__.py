"""The program that gathers facts inside an image, with only Python 3.7's standard library."""
