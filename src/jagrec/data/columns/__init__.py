"""What kind each column is, and how a block's values become numbers, labels and ids."""
