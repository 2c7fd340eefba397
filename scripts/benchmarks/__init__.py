"""Hearth against llama.cpp. docs/performance.md has the method and the results."""
