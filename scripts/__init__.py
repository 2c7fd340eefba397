"""Set-up, test, benchmark and code-generation commands."""
