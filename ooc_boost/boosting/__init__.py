"""A training run, from a store to models. `session.run_training` is the entry point."""
