"""The compiled kernels, and the rules that turn each operator into calls of them."""
