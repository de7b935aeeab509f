"""Makes `import dschat` mean this checkout, installed or not, whenever this folder is on `sys.path`."""

import importlib.util
import sys
from pathlib import Path


def module_for(name: str, folder: str):
    spec = importlib.util.spec_from_file_location(name, Path(__file__).resolve().parent / folder / "__init__.py")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    return sys.modules[name]


package = module_for("dschat", "training")
package.utils = module_for("dschat.utils", "utils")
for module in (package.utils, package):
    module.__spec__.loader.exec_module(module)

if __name__ == "__main__":
    importlib.import_module("dschat.cli").main()
