"""A backend for torch.compile, which cuts a model into pieces wherever Python reads a tensor's values."""
