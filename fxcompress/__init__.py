"""Smaller and faster PyTorch models, by rewriting their torch.fx graph."""
