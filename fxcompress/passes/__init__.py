"""Declarative rewrite rules, one file to a family."""
