"""The passes that turn layers into other layers, or into weights."""
