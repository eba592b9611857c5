"""What all reports have in common."""

import dataclasses
import json
import math
import pickle

import pytest

import ptfile
from tests.support import STATE, written


@pytest.mark.parametrize("operation", ["info", "show", "stats", "verify", "scan"])
def test_reports_are_frozen_picklable_and_strict(operation):
    report = getattr(ptfile, operation)(written(STATE | {"loss": math.nan}))
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["ok"] is True
    assert pickle.loads(pickle.dumps(report)).to_dict() == report.to_dict()
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.file = "other"
