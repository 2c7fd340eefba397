"""The node that got a request: it turns the prompt into tokens, finds them a driver, and turns the answer into text."""
