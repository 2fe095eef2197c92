"""The `maxtext` command: its table of subcommands, and all tuning of the process."""
