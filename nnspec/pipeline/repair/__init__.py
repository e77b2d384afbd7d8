"""The terms that counterexample-guided fine-tuning adds to the loss."""
