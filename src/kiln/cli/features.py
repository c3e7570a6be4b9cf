"""List the changes that kiln can make to vLLM, with their switches."""

import argparse

from kiln.build import feature_list
from kiln.cli import _options
from kiln.system import text

GROUP = "build"


def configure(parser: argparse.ArgumentParser) -> None:
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print each manifest as JSON")
    forms.add_argument("--markdown", action="store_true", help="print docs/develop/feature-list.md")


def run(args: argparse.Namespace) -> int:
    found = feature_list.manifests()
    if args.json:
        _options.print_json({"features": [{"name": name, **each} for name, each in found.items()]})
    elif args.markdown:
        print(feature_list.page(found), end="")
    else:
        text.table(
            [(name, each.get("switch", ""), each["summary"]) for name, each in found.items()], indent=""
        )
    return 0
