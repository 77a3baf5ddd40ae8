"""The site's settings (mirrors, proxies, a CA, credentials), and reading users' files."""
