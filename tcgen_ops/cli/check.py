"""Check an FP4 checkpoint without loading it. The exit status is 1 if it would not load."""

import argparse
from dataclasses import asdict

from tcgen_ops.cli import options

_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, "an FP4 checkpoint: a hub name or a folder")


def run(args: argparse.Namespace) -> int:
    from tcgen_ops.hf.checking import check

    report = check(args.model, args.trust_remote_code)
    if args.json:
        options.print_json({"ok": not report.errors, **asdict(report)})
        return int(bool(report.errors))
    if report.dialect:
        matrices = ", ".join(f"{count} {kind}" for kind, count in report.matrices.items())
        floors = ", ".join(map(str, report.activation_bits))
        print(f"{report.dialect}: {matrices} matrices; activation_bits {floors}; {options.size(report.bytes)}")
    for label, findings in (("error", report.errors), ("warning", report.warnings)):
        for finding in findings[:_SHOWN]:
            print(f"{label}: {finding}")
        if len(findings) > _SHOWN:
            print(f"and {len(findings) - _SHOWN} more {label}s, which --json lists")
    print("The checkpoint will not load." if report.errors else "OK")
    return int(bool(report.errors))
