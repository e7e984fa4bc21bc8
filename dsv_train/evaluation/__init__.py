"""Making videos with a trained model, and scoring them."""
