"""Which documents are kept: filters, duplicates, budgets and bad lines, and the counts of each."""
