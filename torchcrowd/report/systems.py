"""A listening test as a report section: the systems' means, and their differences."""

from torchcrowd.raters.systems import Comparison
from torchcrowd.report.charts import interval_chart
from torchcrowd.report.page import Block, Drawing, Section, Tabular

MAX_CONTRASTS = 30


def describe_pairing(found: Comparison) -> str:
    column = found.means.columns[0]
    if found.group is None:
        return "No items are paired: each is taken to be unrelated to the others."
    if not found.paired:
        return (
            f"The items are grouped by {found.group}, and not paired: each group has a single "
            f"{column}."
        )
    return (
        f"The items are paired by {found.group}: {found.paired:,} groups have more than one "
        f"{column}."
    )


def describe_comparison(found: Comparison) -> str:
    """As a paper would."""
    column = found.means.columns[0]
    samples = " and ".join(f"{count:,} {name}" for name, count in found.samples.items())
    return (
        f"{describe_pairing(found)} The {'means' if 'mean' in found.means else 'shares'} by "
        f"{column} come from a linear mixed model with random intercepts for the {samples}. Their "
        "95% intervals are cluster-robust over those, with Satterthwaite's degrees of freedom. "
        "The p-values of the pairwise differences are adjusted by Holm's method."
    )


def systems_section(found: Comparison, method: str) -> Section:
    means, contrasts = found.means, found.contrasts
    column = means.columns[0]
    estimate = "mean" if "mean" in means else "share"
    names = means[column].astype(str)
    if estimate == "share":
        names += ": " + means["class"].astype(str)
    chart = interval_chart(means, names.tolist(), [estimate], [False] * len(means))
    blocks: list[Block] = [
        method,
        Drawing(chart, f"{estimate}s", "With 95% intervals."),
        Tabular(means),
    ]
    if len(contrasts):
        clear = (contrasts["p_holm"] < 0.05).sum()
        legend = (
            f"{clear:,} of {len(contrasts):,} differences have p_holm under 0.05. Each interval "
            "is for one pair."
        )
        if len(contrasts) > MAX_CONTRASTS:
            contrasts = contrasts.drop_duplicates(
                [column, *contrasts.columns.intersection(["class"])]
            )
            legend += " Here each is set against the next; the file of contrasts has all pairs."
        shown = {name: [_p_value(p) for p in contrasts[name]] for name in ("p", "p_holm")}
        blocks += [legend, Tabular(contrasts.assign(**shown))]
    return Section(f"By {column}", blocks)


def _p_value(p: float) -> str | float:
    return "<0.001" if p < 0.001 else p
