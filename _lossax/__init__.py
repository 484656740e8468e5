"""Private logic that two or more of the lossax packages need. It imports none of them."""
