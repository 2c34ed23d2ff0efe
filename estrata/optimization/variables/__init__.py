"""Cheaper updates of embedding tables, and no copies of them."""
