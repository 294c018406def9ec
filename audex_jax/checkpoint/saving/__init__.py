"""Saving adapters, conversions and exports, and the fingerprints that identify weights."""
