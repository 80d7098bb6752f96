"""Generation: its settings, its batches, drafts, and capture while it runs."""
