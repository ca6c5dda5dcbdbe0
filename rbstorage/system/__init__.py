"""Every call to the operating system.

The layers above import no `os`, `fcntl` or `mmap` of their own. So a test that replaces `os` and
the functions of `libc` in this package can make any one call fail.
"""
