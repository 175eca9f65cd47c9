"""The reference table of families, derived from the code."""

from jaxnll.families.catalog import EXAMPLES

# Besides `nll` and `sample`. "cdf" implies the tails, quantiles, intervals and `crps`.
METHODS = ("mean", "variance", "mode", "cdf", "entropy", "kl", "decide")


def build_family_table() -> list[dict[str, str]]:
    return [
        {
            "family": repr(family),
            "target": target,
            "raw outputs": ", ".join(output.label for output in family.outputs),
            "methods": ", ".join(name for name in METHODS if name in family.offers),
        }
        for family, target in EXAMPLES.items()
    ]
