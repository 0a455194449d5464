"""Matrix products, and the register tiles that convolutions share with them."""
