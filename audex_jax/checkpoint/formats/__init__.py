"""The file formats that configs and weights come in."""
