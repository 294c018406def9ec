"""Tokenizing, splitting and comparing text."""
