"""Where packages come from: Python indexes, conda-forge and Git, and the cache of their files."""
