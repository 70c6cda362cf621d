"""The `gpuslots` command, one file for each subcommand. Private."""
