"""Scores a frozen encoder by the best of 13 linear classifiers, with the reference's protocol.

python -m jssl.main --config=configs/linear.py --config.encoder=SOURCE \\
    --config.evaluation.train_path=FOLDER --config.evaluation.val_path=FOLDER
"""

from ml_collections import ConfigDict

import jssl


def get_config() -> ConfigDict:
    return jssl.base_config("task:linear")
