"""The random cases by name. A name such as `skinny-17` decides everything about its case."""

from dataclasses import replace

from tests.stress import attention, products
from tests.stress.case import Chooser
from tests.stress.placement import Placement

# Compiling is most of a case's time, so families of several kernels have fewer cases.
COUNTS = {
    products.dense: 280,
    products.waves: 50,
    products.over_operand: 30,
    products.skinny: 250,
    products.long_sum: 70,
    products.batched: 150,
    products.fp8: 200,
    products.dense_gradients: 40,
    products.mlp_gradients: 25,
    products.contraction: 130,
    products.ragged: 150,
    products.ragged_gradients: 20,
    products.quantized: 330,
    attention.masked: 100,
    attention.crowded: 25,
    attention.gradients: 35,
    attention.hard: 30,
    attention.over_keys: 15,
    attention.short: 85,
    attention.paged: 60,
    attention.packed: 25,
}
FAMILIES = {family.__name__: family for family in COUNTS}


def names():
    """The families take turns, so that a run which is cut short has had its share of each."""
    places = {f"{family.__name__}-{i}": i / count for family, count in COUNTS.items() for i in range(count)}
    return sorted(places, key=places.get)


def draw(name):
    """A fifth of every family's cases run on slices of larger arrays."""
    case, place = FAMILIES[name.partition("-")[0]](Chooser(name)), Chooser(f"{name} placement")
    return replace(case, placement=Placement.drawn(place)) if not case.placement and place.chance(0.2) else case
