"""Count-based predictions of the next token: n-gram tables, the prior and the n-gram cache."""
