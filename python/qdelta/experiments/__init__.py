"""Trains language models of each rule on a text, and measures these or any others.

It is a command, `python -m qdelta.experiments`, and has nothing to import.
"""
