"""The default ranking model: target statistics of columns and crosses, beside the tables."""
