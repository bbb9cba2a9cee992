"""The methods of transformers and sentence-transformers models, run by their own code on compiled graphs."""
