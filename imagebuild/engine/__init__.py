"""Container engines. No other package uses the Docker SDK or an engine's own program."""
