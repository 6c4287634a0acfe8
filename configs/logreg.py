"""Scores a frozen encoder by logistic regression on its CLS token, with the reference's protocol.

python -m jssl.main --config=configs/logreg.py --config.encoder=SOURCE \\
    --config.evaluation.train_path=FOLDER --config.evaluation.val_path=FOLDER
"""

from ml_collections import ConfigDict

import jssl


def get_config() -> ConfigDict:
    return jssl.base_config("task:logreg")
