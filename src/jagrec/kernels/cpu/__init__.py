"""The CPU back end: Numba kernels that run on PyTorch's own threads.

A *driver* divides a batch among tasks, whatever the tables' shapes. For each table it calls a
*row kernel*, compiled for that table's dimension, dtype and optimizer.
"""
