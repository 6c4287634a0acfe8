"""Operations that have a GPU kernel beside their plain twin. Each takes a `Compute`, and picks between the two."""
