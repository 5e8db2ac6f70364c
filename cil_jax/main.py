"""The `cil-jax` command, also run as `python -m cil_jax.main`."""

import importlib
import sys
from collections.abc import Sequence

from cil_jax._commands import parser, process
from cil_jax._errors import Stop

_MODULES = {
    "learning": ("train", "refit", "import", "add", "edit"),
    "compacting": ("compact",),
    "sweeping": ("sweep",),
    "serving": ("predict", "evaluate", "export", "info"),
    "inspecting": ("report", "check", "pack"),
}


def _main(arguments: Sequence[str]) -> int:
    try:
        flags = parser.parse(arguments)
        process.log_to_stderr(getattr(flags, "verbose", False))
        module = next(name for name, commands in _MODULES.items() if flags.command in commands)
        if module != "inspecting":
            process.start_jax(flags)
        getattr(importlib.import_module(f"cil_jax._commands.{module}"), f"run_{flags.command}")(
            flags
        )
    except Stop as error:
        print(f"cil-jax: {error}", file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:
        return 141
    except OSError as error:
        print(f"cil-jax: {error}. Fix that, and run the same command again.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("cil-jax: Interrupted. The same command resumes a run.", file=sys.stderr)
        return 130
    return 0


def _run() -> None:
    process.exit_as_preempted_on_sigterm()
    sys.exit(_main(sys.argv[1:]))


if __name__ == "__main__":
    _run()
