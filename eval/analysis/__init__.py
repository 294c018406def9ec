"""What the numbers show: intervals, comparisons and gates."""
