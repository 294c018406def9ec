"""Tokenizing, splitting and comparing text, and reading lists of it."""
