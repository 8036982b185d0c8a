from xml.etree import ElementTree

import xarray as xr

from pymc_calib.analysis.check.report import CalibrationCheck, Finding


def test_in_a_notebook_the_users_text_stays_text():
    name = '<script>alert("&")</script>'
    report = CalibrationCheck(
        [Finding("at_bound", f"{name} piles up; see `{name}`.")],
        xr.Dataset({"mean": ("parameter", [1.0])}, {"parameter": [name]}),
        noise=xr.Dataset({"sd": ("noise_group", [1.0])}, {"noise_group": [name]}),
    )
    page = ElementTree.fromstring(report._repr_html_())
    assert page.find(".//script") is None
    assert page.find(".//code").text == name
    assert [row[0].text for row in page.iterfind(".//tbody/tr")] == [name, name]
    assert "".join(page.find(".//li").itertext()) == f"Warning (at_bound): {name} piles up; see {name}."
