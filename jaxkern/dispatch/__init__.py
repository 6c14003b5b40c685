"""Named rules for each operation, in order. Each answers with a plan or with a reason."""
