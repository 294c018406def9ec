"""The results folder: its files, its journal, and its earlier formats."""
