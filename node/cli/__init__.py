"""The command line. Heavy imports wait until a command needs them, so that `status` and --help answer at once."""
