"""The intrinsics of language.py, in LLVM's terms. Only compiling imports them."""
