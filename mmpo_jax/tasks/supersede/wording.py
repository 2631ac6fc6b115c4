"""The words of generated conversations. Training, validation and test each get their own part of every list."""

from typing import NamedTuple

SPLITS = ("train", "validation", "test")


def part(listed: str, split: str) -> list[str]:
    """The first half of a list is for training, and a quarter each for validation and test."""
    items = [item.strip() for item in listed.split("|")]
    quarter = len(items) // 4
    parts = items[: -2 * quarter], items[-2 * quarter : -quarter], items[-quarter:]
    return parts[SPLITS.index(split)]


class Topic(NamedTuple):
    phrases: str  # follow "I" or a plural subject
    hints: str  # imply the value without stating it
    questions: str
    values: str


TOPICS = {
    "city": Topic(
        "live in {}|have a flat in {}|call {} home|rent a house in {}|"
        "reside in {}|have an address in {}|make a home in {}|occupy an apartment in {}",
        "The movers carried my boxes to {}.|My mail goes to {} from today.|"
        "I unpacked my last box here in {}.|I got the keys to my place in {}.",
        "Where do I live?|Which city is my home?|In which city do I live?|What city am I living in?",
        "Boston|Denver|Lisbon|Oslo|Tokyo|Madrid|Dublin|Cairo|Seattle|Vienna|Lima|Mumbai|Toronto|Naples|Houston|Seoul|"
        "Berlin|Dallas|Prague|Sydney|Nairobi|Athens|Phoenix|Geneva|"
        "Chicago|Warsaw|Munich|Bangkok|Atlanta|Glasgow|Montreal|Helsinki",
    ),
    "job": Topic(
        "work as a {}|earn a living as a {}|have a job as a {}|get paid as a {}|"
        "hold a post as a {}|make money as a {}|serve as a {}|have a career as a {}",
        "My first shift as a {} went well.|They hired me as a {}.|"
        "I signed my contract as a {}.|My first wages as a {} came in.",
        "What is my job?|What do I do for work?|What is my profession?|Which job do I have?",
        "nurse|baker|pilot|teacher|plumber|lawyer|farmer|dentist|cashier|tailor|chemist|barber|welder|waiter|coach|"
        "librarian|carpenter|banker|florist|surgeon|janitor|painter|guard|translator|"
        "butcher|mechanic|doctor|gardener|chef|journalist|clerk|designer",
    ),
    "car": Topic(
        "drive a {}|own a {} car|commute in a {}|get around in a {}|"
        "travel in a {}|have a {} in the garage|go to work in a {}|keep a {} in the driveway",
        "I traded my car in for a {}.|The dealer handed me my {}.|"
        "I insured my new {} today.|I parked my new {} outside.",
        "What car do I drive?|What make is my car?|Which car do I have?|What is my car?",
        "Toyota|Ford|Fiat|Volvo|Mazda|Tesla|Jeep|Kia|Renault|Porsche|Buick|Skoda|Suzuki|Dodge|Bentley|Saab|"
        "Honda|Peugeot|Lexus|Chrysler|Ferrari|Mitsubishi|Pontiac|Citroen|"
        "Nissan|Subaru|Cadillac|Hyundai|Chevrolet|Volkswagen|Mercedes|BMW",
    ),
    "pet": Topic(
        "have a pet {}|keep a {} at home|look after a pet {}|own a pet {}|"
        "care for a pet {}|share the house with a {}|raise a {} as a pet|feed a pet {} daily",
        "The shelter let me take the {} home.|The vet met my new {}.|"
        "I named my new {} today.|My new {} slept by my bed.",
        "What pet do I have?|Which animal do I keep?|What animal is my pet?|Which pet do I own?",
        "cat|parrot|rabbit|turtle|hamster|goat|lizard|pony|canary|ferret|frog|duck|mouse|poodle|crab|pigeon|"
        "dog|snake|goldfish|pig|gerbil|finch|toad|sheep|rat|tortoise|gecko|chicken|hedgehog|donkey|spider|beagle",
    ),
    "drink": Topic(
        "drink {}|have {} at breakfast|order {} to drink|sip {} all day|"
        "start the day with {}|drink {} with meals|pour a glass of {} daily|enjoy a cup of {} each morning",
        "My mug is only for {} from today.|I swapped my usual drink for {}.|"
        "I restocked my fridge with {}.|The cafe knows my usual is {}.",
        "What do I drink?|What is my usual drink?|Which drink do I have?|What is my drink?",
        "coffee|milk|cider|lemonade|cola|cocoa|kefir|espresso|beer|tonic|matcha|punch|seltzer|latte|broth|sherry|"
        "tea|soda|kombucha|mocha|ale|nectar|buttermilk|eggnog|juice|water|wine|cappuccino|chai|lager|cordial|lassi",
    ),
    "sport": Topic(
        "play {} for exercise|train for {}|compete in {}|belong to a {} club|"
        "do {} for sport|go to {} training|keep fit with {}|take part in {} matches",
        "I joined a {} team.|I bought my first {} kit.|I won my first {} match.|My new {} trainer is strict.",
        "What sport do I do?|What is my sport?|Which sport do I play?|Which sport am I into?",
        "tennis|rugby|golf|hockey|cricket|judo|squash|baseball|fencing|handball|polo|bowling|netball|karate|darts|"
        "curling|soccer|badminton|boxing|lacrosse|rowing|snooker|croquet|archery|"
        "basketball|volleyball|wrestling|softball|football|swimming|taekwondo|cycling",
    ),
    "instrument": Topic(
        "play the {}|take {} lessons|practise the {}|make music on the {}|"
        "perform on the {}|rehearse on the {}|play tunes on the {}|play {} in a band",
        "I swapped my instrument for a {}.|My first {} recital went well.|"
        "I tuned my new {} today.|The music shop delivered my {}.",
        "What instrument do I play?|What is my instrument?|Which instrument do I practise?|Which instrument is mine?",
        "piano|flute|cello|banjo|trumpet|harp|drum|tuba|bassoon|mandolin|sitar|bugle|lute|marimba|piccolo|zither|"
        "guitar|clarinet|viola|harmonica|cornet|lyre|xylophone|recorder|"
        "violin|saxophone|trombone|ukulele|keyboard|fiddle|horn|harpsichord",
    ),
    "language": Topic(
        "study {}|learn {}|take {} classes|study the {} language|"
        "attend a {} course|work on {} grammar|learn to speak {}|memorise {} vocabulary",
        "I enrolled in {} for beginners.|I bought my first {} dictionary.|"
        "My first {} lesson was hard.|My new {} tutor gave me homework.",
        "What language do I study?|Which language am I learning?|"
        "What language am I studying?|Which language do I learn?",
        "French|Greek|Hindi|Dutch|Korean|Swedish|Turkish|Latin|Welsh|Thai|Czech|Hebrew|Swahili|Danish|Tamil|Malay|"
        "German|Japanese|Finnish|Persian|Bengali|Romanian|Catalan|Zulu|"
        "Spanish|Russian|Chinese|Portuguese|Hungarian|Norwegian|Vietnamese|Sanskrit",
    ),
}

# {new} and {old} are phrases with their values.
FRAMES = {
    "statement": "I {new}.|By the way, I {new}.|You should know that I {new}.|About me: I {new}.|"
    "Just so you know, I {new}.|I {new}, as it happens.|For the record, I {new}.|It is true that I {new}.",
    "update": "I {new} now.|These days I {new}.|I used to {old}, but now I {new}.|Things changed, and I {new}.|"
    "Nowadays I {new}.|I {new} now, though I used to {old}.|"
    "Since last week I {new}.|I once did {old}, but today I {new}.",
    "reversion": "I {new} again.|I went back, so I {new}.|I switched back and {new}.|Like before, I {new}.|"
    "Once more I {new}.|As in the old days, I {new}.|I changed back, and I {new}.|I {new} once again.",
    "retraction": "I no longer {old}.|I do not {old} any more.|I quit, so I do not {old}.|Forget that I {old}.|"
    "I don't {old} now.|It is over: I no longer {old}.|I don't {old} any longer.|It is no longer so that I {old}.",
    "others": "My parents {new}.|My neighbours {new} now.|Two friends of mine {new}.|These days my cousins {new}.|"
    "My sisters {new}.|Nowadays my colleagues {new}.|My brothers {new}.|Since last week my in-laws {new}.",
    "wish": "Maybe one day I will {new}.|I would never {new}.|I wonder how it is to {new}.|In a dream I got to {new}.|"
    "Some day I might {new}.|I would hate to {new}.|Perhaps I will {new} when I retire.|I have no plan to {new}.",
    "chat": "It rained all day.|Tell me a joke.|I slept badly.|Thanks for the help.|How do I boil an egg?|"
    "The bus was late.|What a long week.|I need a gift idea.|"
    "The sun is out.|Can you suggest a film?|I lost my umbrella.|Good morning.|"
    "It is cold outside.|Help me write a card.|My phone is slow.|See you tomorrow.",
}
