"""The `harness-runner` command: flags, signals, logging and exit codes."""

import sys

__all__: "list[str]" = []


def _has_our_sdk() -> bool:
    try:
        import beeos
    except ImportError:
        return False
    return "Harness" in getattr(beeos, "__all__", ())


# Here, because every other module of the command imports the SDK.
if not _has_our_sdk():
    print(
        "harness-runner: the package `beeos` here is not this SDK, most likely because installing "
        "or removing the vendor's client of that name on PyPI has broken it, so run `pip uninstall "
        "beeos beeos-harness` and install this project again (its README says how to have both)",
        file=sys.stderr,
    )
    sys.exit(2)
