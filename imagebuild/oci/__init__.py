"""Images as plain values: their layers, the store that keeps them, archives and registries."""
