"""The Triton back end. With TRITON_INTERPRET=1 it also runs on CPU tensors, for tests."""
