"""Reads and writes Hugging Face model folders. Code in such a folder is never run."""
