"""Arguments and terminal output. Each subcommand is a module with `configure` and `run`."""
