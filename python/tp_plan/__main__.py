"""The `tp-plan` command."""

import signal
import sys

from tp_plan import _core


def main() -> int:
    # Python's handlers would run only once the command has returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    return _core.command_line(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
