"""A small invented catalogue, for runs with no data."""

import numpy as np

from mmpo_jax.data.shop import Instruction, Product, Shop

_KINDS = {
    "Clothing": ("jacket", "scarf", "sweater"),
    "Kitchen": ("kettle", "mug", "teapot"),
    "Outdoors": ("backpack", "lantern", "tent"),
}
_BRANDS = ("Alder", "Brisk", "Corvo", "Dune", "Ember", "Fjord")
_ATTRIBUTES = ("easy care", "hand made", "heavy duty", "light weight", "recycled", "water resistant")
_OPTIONS = {"color": ("black", "blue", "green", "red", "white"), "size": ("small", "medium", "large")}


def generate_shop(count: int = 200) -> Shop:
    shop = Shop()
    rng = np.random.default_rng(0)

    def some(values: tuple[str, ...], size: int) -> tuple[str, ...]:
        return tuple(rng.choice(values, size, replace=False).tolist())

    for number in range(count):
        asin = f"P{number:03}"
        [department] = some(tuple(_KINDS), 1)
        [brand] = some(_BRANDS, 1)
        attributes = some(_ATTRIBUTES, 2)
        [kind] = some(_KINDS[department], 1)
        shop.products[asin] = Product(
            asin=asin,
            name=f"{brand} {attributes[0]} {kind}",
            description=f"This {kind} is {' and '.join(attributes)}.",
            bullets=attributes,
            prices=(float(rng.integers(5, 90)),),
            options={name: some(_OPTIONS[name], 2) for name in some(tuple(_OPTIONS), int(rng.integers(3)))},
            query=kind,
            categories=(department, kind),
        )
        shop.attributes[asin] = attributes
        shop.instructions.append(Instruction(asin, f"I need a {', '.join(attributes)} {kind}", attributes, None))
    return shop
