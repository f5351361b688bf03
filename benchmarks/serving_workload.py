"""What the clients of the serving benchmark ask: a shop's help desk, with one system prompt."""

import random
from dataclasses import dataclass

SYSTEM = """\
You are the help desk of Fernhill Outfitters, an online shop for walking and camping gear. Answer \
in plain, friendly English, explain your reasons, and end with what the customer should do next.

Delivery. Orders placed before 2 pm on a working day leave the warehouse that day. Standard \
delivery takes three to five working days and is free above 60 pounds. Express delivery takes one \
working day and costs 8 pounds. Fuel and gas canisters travel by road only.

Returns. Unused goods can be returned within 45 days for a full refund. Boots may be tried \
indoors. Climbing ropes, helmets and food cannot be returned unless they are faulty. A refund \
reaches the card within five working days of the parcel's arrival.

Repairs. Tents, rucksacks and jackets have a guarantee of three years, which covers seams, zips \
and poles, but not wear or accidents. The workshop also takes paid repairs, and quotes first.

Care. Down is washed on a gentle cycle with down soap, and dried on low heat. Waterproofs are \
washed without softener, and then reproofed. Leather dries away from radiators, and is waxed \
afterwards. A tent is always stored dry.

Rules. Never invent a price, a stock level or a delivery date. Never ask for a card number or a \
password. Give no medical advice. If a customer reports an injury, or asks for a person, pass the \
conversation to the duty manager."""

_PRODUCTS = ["tent", "rucksack", "down jacket", "sleeping bag", "stove", "head torch", "raincoat"]
_PLACES = ["Snowdonia", "the Pyrenees", "Iceland", "Dartmoor", "the Cairngorms", "Norway"]
_QUESTIONS = [
    "Order {order}: I am taking my new {product} to {place}. Explain in detail how to prepare.",
    "Order {order}: my {product} got muddy in {place}. How do I clean it, step by step?",
    "Order {order}: list five things to check on a {product} before a week in {place}.",
    "Order {order}: describe how to choose the right {product} for winter in {place}.",
]

ANSWER_TOKENS = 32, 96
"""The limits differ, so that requests join and leave at different times."""


@dataclass(frozen=True)
class Question:
    text: str
    max_tokens: int

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": self.text}]


def questions(count: int, seed: int, most_tokens: int) -> list[Question]:
    """Random questions, which all differ within their first few tokens."""
    luck = random.Random(seed)
    return [
        Question(
            luck.choice(_QUESTIONS).format(
                order=order, product=luck.choice(_PRODUCTS), place=luck.choice(_PLACES)
            ),
            min(luck.randint(*ANSWER_TOKENS), most_tokens),
        )
        for order in luck.sample(range(10_000, 100_000), count)
    ]
