"""What every kernel shares: bounds, mask, scores, softmax and gradient arithmetic."""
