"""What a job minimises: one file for each objective."""
