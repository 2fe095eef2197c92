"""Input and output: local files, gs:// and s3:// buckets, and the Hugging Face hub."""
