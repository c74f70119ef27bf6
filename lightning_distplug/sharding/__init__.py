"""What a model needs whose parameters are spread over ranks."""
