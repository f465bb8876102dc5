"""Forward passes and sampling that compute each distinct prefix once."""
