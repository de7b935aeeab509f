"""Installs `training/` as `dschat` and `utils/` as `dschat.utils`; pyproject.toml holds the rest."""

from setuptools import find_packages, setup

LINKED_FOLDERS = ["step2_reward_model_finetuning", "utils", "utils.*"]

setup(
    package_dir={"dschat": "training", "dschat.utils": "utils"},
    package_data={"dschat.utils.model.files": ["shapes.json"], "dschat.tools": ["*.html"]},
    packages=[
        "dschat",
        "dschat.utils",
        *(f"dschat.{name}" for name in find_packages("training", exclude=LINKED_FOLDERS)),
        *(f"dschat.utils.{name}" for name in find_packages("utils")),
    ],
)
