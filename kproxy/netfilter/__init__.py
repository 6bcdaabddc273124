"""Reading and writing the kernel's packet filter. Nothing here knows of Services' rules."""
