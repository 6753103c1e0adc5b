"""The saved model and prediction."""
