"""Backend choice, autograd and torch.library registration. Arguments are checked already."""
