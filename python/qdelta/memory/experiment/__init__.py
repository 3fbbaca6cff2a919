"""Trains small models of each rule on associative recall, and measures what they remember.

It is a command, `python -m qdelta.memory.experiment`, and has nothing to import.
"""
