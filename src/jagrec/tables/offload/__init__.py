"""Tables whose rows live in a file, or in host memory, and come to the kernels on demand."""
