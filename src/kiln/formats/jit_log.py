"""What a server says of a kernel that its image lacks. An edit here compiles every listed kernel again."""

COMPILING = "Compiling a kernel that is not in the image"
NOT_COMPILING = "forbids compiling it"
