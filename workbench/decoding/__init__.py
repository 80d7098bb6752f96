"""Generation: our token loop with its cache and drafts, and the way to transformers' loop for what ours does not do."""
