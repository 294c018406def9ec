"""The kinds of file that hold rows, as their standard readers give them."""
