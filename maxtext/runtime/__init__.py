"""The processes of a job, and the hardware that they run on."""
