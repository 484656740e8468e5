"""Networks, and the tasks that they are trained on."""
