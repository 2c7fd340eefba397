"""How models mark reasoning and tool calls in an answer: a file for each format, with its parser and its grammar."""
