"""Find data files, and read them as blocks of columns. `readers` has one module for each format."""
