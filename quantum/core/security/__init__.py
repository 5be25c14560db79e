"""Security groups, port security and allowed address pairs."""
