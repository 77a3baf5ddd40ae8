"""The command line. It parses arguments, calls the API and prints, and decides nothing."""
