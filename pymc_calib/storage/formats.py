"""The version of each stored format."""

from pymc_calib.storage.records import Record

VERSIONS = {"result": 2, "checkpoint": 2, "ensemble runs": 2, "sequential design": 1, "learning calls": 1}
# What ``sample`` notes in a result: on each free variable, and the names of the observed variables and Potentials.
FREE_VARIABLE_ATTRIBUTE, TERMS_ATTRIBUTE = "free_variable", "likelihood_terms"


def stamp(kind: str, version: int | None = None) -> Record:
    """Return the entries that mark a record as a format, by default in its newest version."""
    return {"format": kind, "format_version": version or VERSIONS[kind]}


def check_stamp(record: Record, kind: str, source: object) -> None:
    """Refuse a record of another kind, or one that a later release wrote."""
    if record.get("format") != kind:
        raise ValueError(f"{source} is not in pymc_calib's {kind!r} format.")
    if record["format_version"] > VERSIONS[kind]:
        raise ValueError(
            f"{source} has {kind} format version {record['format_version']}, which is newer than this "
            f"pymc_calib reads (up to {VERSIONS[kind]}). Upgrade pymc_calib to open it."
        )
