"""The `kronrl` command."""

import signal
import sys

from . import _native


def main() -> None:
    # Python's handler only sets a flag, which is not checked while native code runs.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(["kronrl", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
