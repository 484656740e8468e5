"""The two published methods, as their authors give them."""
