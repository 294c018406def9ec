"""The files that users bring: manifests and voices."""
