"""The `quantum` command. Each subcommand is an entry point in `quantum.commands`."""
