"""Guessing a stream's next tokens, so that one trip round the ring checks several.

A guess is kept only if it is the token that sampling draws there anyway, so guesses never change an answer.
"""
