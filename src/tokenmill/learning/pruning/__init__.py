"""Cutting a trained vocabulary down to the tokens that a corpus uses most."""
