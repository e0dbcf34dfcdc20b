"""TensorFlow's Example messages."""
