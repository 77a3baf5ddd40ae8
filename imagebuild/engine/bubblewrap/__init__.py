"""The sandbox that needs no engine, and the unpacked layers that it mounts."""
