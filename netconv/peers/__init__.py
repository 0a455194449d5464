"""Other engines, as references and as peers. The runtime never uses them."""
