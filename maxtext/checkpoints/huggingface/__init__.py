"""Hugging Face model folders, read and written. No code of theirs is ever run."""
