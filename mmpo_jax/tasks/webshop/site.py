"""The shop's pages: search, results, item and details."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from mmpo_jax.data.shop import Product, Shop
from mmpo_jax.tasks.environment import Action, Environment, Move, Observation, Tool
from mmpo_jax.tasks.objectives import search
from mmpo_jax.tasks.retrieval import Bm25
from mmpo_jax.tasks.webshop import goals
from mmpo_jax.tasks.webshop.goals import Goal

TOOLS = (
    Tool("search", "Lists products.", {"query": str}),
    Tool("click", "Presses a [button] of the page. Choose the options, then press Buy Now.", {"button": str}),
)
_PAGE = 10  # results on a page
_RESULTS = 50
_BUY = "Buy Now"
_NEXT = "Next >"
_BACK = "< Prev"
_HOME = "Back to Search"
_Buttons = Mapping[str, Callable[[], Observation]]


class Catalogue:
    def __init__(self, shop: Shop) -> None:
        self.attributes = shop.attributes
        self._products = list(shop.products.values())
        self._index = Bm25([_indexed(product) for product in self._products])

    def search(self, query: str) -> list[Product]:
        return [self._products[number] for number in self._index.search(query, _RESULTS)]


class Site(Environment):
    def __init__(self, catalogue: Catalogue, goal: Goal) -> None:
        self._catalogue = catalogue
        self._goal = goal
        self._buttons: _Buttons = {}
        self._results: list[Product] = []
        self._reward = 0.0

    def step(self, action: Action) -> Observation:
        if action.tool == "search":
            self._results = self._catalogue.search(action.arguments["query"])
            return self._result_page(0)
        press = self._buttons.get(_label(action.arguments["button"]))
        if press:
            return press()
        return Observation("This page has no such button.", invalid=True)

    def reward(self) -> float:
        return self._reward

    def _show(self, buttons: _Buttons, lines: Sequence[str], inline: _Buttons | None = None) -> Observation:
        """Shows a page. `buttons` go on top, where truncation spares them. `inline` ones already appear in `lines`."""
        buttons = {_HOME: self._home, **buttons}
        self._buttons = {_label(name): press for name, press in {**(inline or {}), **buttons}.items()}
        return Observation("\n".join([" ".join(f"[{name}]" for name in buttons), *lines]))

    def _home(self) -> Observation:
        self._buttons = {}
        return Observation("Search for a product.")

    def _result_page(self, page: int) -> Observation:
        shown = self._results[page * _PAGE : (page + 1) * _PAGE]
        buttons = {}
        if page > 0:
            buttons[_BACK] = lambda: self._result_page(page - 1)
        if len(self._results) > (page + 1) * _PAGE:
            buttons[_NEXT] = lambda: self._result_page(page + 1)
        lines = [f"[{product.asin}] {product.name} ${goals.price(product):.2f}" for product in shown]
        items = {product.asin: functools.partial(self._item_page, product, {}, page) for product in shown}
        return self._show(buttons, [f"{len(self._results)} results, page {page + 1}", *lines], items)

    def _item_page(self, product: Product, chosen: Mapping[str, str], page: int) -> Observation:
        def details(*lines: str) -> Observation:
            return self._show({_BACK: lambda: self._item_page(product, chosen, page)}, lines)

        def choose(value: str) -> Observation:
            # If several options offer this value, prefer one that is still unset, then one set to another value.
            offering = [name for name, values in product.options.items() if value in values]
            name = min(offering, key=lambda name: (name in chosen, chosen.get(name) == value))
            return self._item_page(product, {**chosen, name: value}, page)

        buttons = {
            _BACK: lambda: self._result_page(page),
            "Description": lambda: details(product.description),
            "Features": lambda: details(*product.bullets),
            _BUY: lambda: self._buy(product, list(chosen.values())),
        }
        lines = [
            f"{product.name} ${goals.price(product):.2f}",
            *(f"Chosen {name}: {value}" for name, value in chosen.items()),
            *(f"{name}: {' '.join(f'[{value}]' for value in values)}" for name, values in product.options.items()),
        ]
        choices = {value: functools.partial(choose, value) for values in product.options.values() for value in values}
        return self._show(buttons, lines, choices)

    def _buy(self, product: Product, options: list[str]) -> Observation:
        self._reward = goals.reward(self._goal, product, self._catalogue.attributes.get(product.asin, ()), options)
        return Observation(", ".join([product.asin, *options]), done=True)


def buy(catalogue: Catalogue, goal: Goal) -> Iterator[Move]:
    """A scripted buyer who knows the right product. It searches for the kind wanted, or failing that by name."""
    product = goal.product
    query = " ".join([product.query, *goal.attributes])
    found = catalogue.search(query)
    if product not in found[:_PAGE]:
        query = product.name
        found = catalogue.search(query)
    if product not in found:
        return
    yield Move("Next: search.", search(query))
    for _ in range(found.index(product) // _PAGE):
        yield Move("Not on this page.", _click(_NEXT))
    yield Move(f"{product.asin} fits.", _click(product.asin))
    offered = [value for values in product.options.values() for value in values]
    values = [_closest(wanted, offered) for wanted in goal.options] if offered else []
    for number, value in enumerate([*values, _BUY]):
        yield Move(f"On {product.asin}. Chosen: {', '.join(values[:number]) or 'nothing'}.", _click(value))


def _closest(wanted: str, offered: Sequence[str]) -> str:
    return max(offered, key=lambda value: (value == wanted, goals.similarity(wanted, value)))


def _click(button: str) -> Action:
    return Action("click", {"button": button})


def _label(text: str) -> str:
    """Letter case, spacing and the kind of bracket do not tell buttons apart."""
    return " ".join(text.lower().replace("[", "(").replace("]", ")").split())


def _indexed(product: Product) -> str:
    options = (f"{name}: {', '.join(values)}" for name, values in product.options.items())
    return " ".join([product.name, product.description, *product.bullets[:1], *options])
