"""Python runs this as it starts, so that a server and its child processes all get the interpreter."""

from tests.fake_cuda import interpreter

interpreter.install()
