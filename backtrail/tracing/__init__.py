"""Recording a function of tensors once, and replaying it without its Python."""
