"""The benchmarks. Each module in `cases` compares one area of mmaptool with its peers."""
