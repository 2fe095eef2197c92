"""The token cache, and its preparation."""
