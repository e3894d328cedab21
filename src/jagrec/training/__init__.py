"""What `jagrec train` does: settings, the training loop, the RUN folder and its report."""
