#!/usr/bin/env python3
"""Times the libraries' own predictors on 1,000 rows of tabular.py's ensembles, on one thread."""

import statistics
import timeit
from functools import partial

import lightgbm
import numpy as np
import xgboost
from sklearn import ensemble
from tabular import DIABETES, DIGITS, rows


def main() -> None:
    gaps = np.random.default_rng(0).random(DIABETES[0].shape) < 0.1
    with_gaps = (np.where(gaps, np.float32("nan"), DIABETES[0]), DIABETES[1])
    forest = ensemble.RandomForestClassifier(200, random_state=0).fit(*DIGITS)
    light = lightgbm.LGBMClassifier(n_estimators=100, verbose=-1, random_state=0).fit(*DIGITS)
    boosted = xgboost.XGBRegressor(n_estimators=500, max_depth=6, learning_rate=0.02, n_jobs=1)
    predictors = {
        "scikit-learn": (forest.predict_proba, DIGITS),
        "LightGBM": (partial(light.booster_.predict, num_threads=1), DIGITS),
        "XGBoost": (boosted.fit(*with_gaps).get_booster().inplace_predict, with_gaps),
    }
    for name, (predict, data) in predictors.items():
        times = timeit.repeat(partial(predict, rows(data, 1000)["X"]), number=1, repeat=15)
        print(f"{name}: {1e3 * statistics.median(times):.1f} ms")


if __name__ == "__main__":
    main()
