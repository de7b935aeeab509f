"""Makes `import dschat` mean this checkout, installed or not, whenever this folder is on `sys.path`."""

import importlib.util
import sys
from pathlib import Path


def bind(name: str, folder: str):
    spec = importlib.util.spec_from_file_location(name, Path(__file__).resolve().parent / folder / "__init__.py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


package = bind("dschat", "training")
package.utils = bind("dschat.utils", "utils")

if __name__ == "__main__":
    importlib.import_module("dschat.cli").main()
