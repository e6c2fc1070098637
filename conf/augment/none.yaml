# Examples are trained on as they are.
