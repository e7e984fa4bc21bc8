from dataclasses import dataclass

import pytest

from dsv_train.config_section import Section, any_text, one_of, ranged
from dsv_train.errors import UserError


@dataclass(frozen=True)
class OvenConfig(Section):
    minutes: int | None = ranged(None, least=1, most=90)
    mode: str = one_of("fan", ("fan", "grill"))
    dish: str = "pie"
    side: str | None = None
    note: str = any_text("")
    racks: list[int] = ranged([1], least=1)


def test_legal_values_and_defaults_pass():
    assert OvenConfig() == OvenConfig(None, "fan", "pie", None, "", [1])
    assert OvenConfig().racks is not OvenConfig().racks
    assert OvenConfig(90, "grill").minutes == 90


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"minutes": 0}, r"oven\.minutes=0 is out of range.*at least 1 and at most 90"),
        ({"racks": [2, 0]}, r"oven\.racks\[1\]=0 is out of range"),
        ({"mode": ""}, r"oven\.mode= is not known.*fan, grill"),
        ({"dish": ""}, r"oven\.dish is empty\. Give it a value\.$"),
        ({"side": " "}, r"oven\.side is empty.*or set oven\.side=null"),
    ],
)
def test_an_illegal_value_is_refused_by_its_key(keys, message):
    with pytest.raises(UserError, match=message):
        OvenConfig(**keys)
