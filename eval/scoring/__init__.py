"""From stored audio to numbers: judges, metrics and protocols."""
