"""From texts, chats and tables to samples, and from answers to tokens."""
