"""The subcommands, for people who look into a job."""
