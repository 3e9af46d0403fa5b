"""The order of the stages (chain.py), and the Prefect flows around it (pipeline.py)."""
