"""The four ways in which a family samples a step from the backbone's hidden state."""
