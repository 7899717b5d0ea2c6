"""The registrations that need Python: fake kernels, FLOP counts and `torch.func`."""
