"""Openings for user turns. Left alone, a small model asks itself only a few kinds of question."""

import functools
import random
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Task:
    """The model continues `opening` in the user's voice, then `closing` is appended.

    A `bare` opening is continued as plain text, with no template and no answer after it.
    """

    opening: str
    closing: str = ""
    min_tokens: int = 4
    max_tokens: int = 48
    bare: bool = False


_WORDS = {
    "ask": "What|Who|When|Where|Why|How|Which|Can you explain|What is the difference between",
    "fact": "who was the|who wrote|who plays|who won the|who sang|when did the|when was the first|"
    "where is the|where does the|what is the name of the|what does the|how many|which country",
    "form": "short story|poem|blog post|letter|email|product description|speech|review|dialogue",
    "role": "teacher|doctor|detective|pirate|chef|historian|lawyer|engineer|travel guide|coach",
    "code": "Python|Python|Python|JavaScript|C++|Java|SQL|Bash",
    "name": "Maria|Tom|Aisha|Chen|Olga|Peter|Nina|Carlos|Emma|Raj|A farmer|A school|"
    "A shop|My uncle",
    "verb": "has|buys|sells|earns|needs|runs|bakes|spends|saves|reads|pays|collects",
    "place": "London|Texas|India|Brazil|Paris|Chicago|Japan|Kenya|Sydney|Moscow|Scotland|Mexico",
    "actor": "Police|Officials|Scientists|A court|The government|A woman|A former player|"
    "The team's manager|Residents|A company|The president|A teenager|Doctors|A film star",
    "foreign": "German: Die|German: Der|German: Nach|German: Es ist|German: Wir haben|German: Im|"
    "French: Le|French: Nous avons|Spanish: El|Spanish: Los|Italian: La|Chinese: 我们",
    "digest": "Summarize the text above.|Give a short summary.|List the main points.|"
    "What happened, and who was involved?|Rewrite this in simpler words.|"
    "Extract the names and dates as JSON.|What does the text say about {topic}?",
}
_article = functools.partial(Task, min_tokens=120, max_tokens=220)
_WEIGHTED_TASKS = [
    # Nothing but copying predicts these, so they teach the head to copy.
    (8, Task("{phrase}{phrase}{phrase}", max_tokens=40, bare=True)),
    (2, Task("")),
    (3, Task("I have a question about {topic}. {ask}")),
    (2, Task("{ask}")),
    (4, Task("{fact}", min_tokens=3, max_tokens=12)),
    (2, Task("Write a {form} about {topic}")),
    (1, Task("Imagine you are a {role}. Talk to me about {topic}")),
    (1, Task("Give me a list of tips on {topic}")),
    (1, Task("Here is a puzzle about {topic}:", max_tokens=64)),
    (2, Task("Write a {code} function that takes {topic}")),
    (4, Task("{name} {verb} {number}", min_tokens=24, max_tokens=80)),
    (1, Task("Solve this step by step: if {number}")),
    (4, Task("Translate into English from {foreign}", min_tokens=12, max_tokens=36)),
    (1, Task("Translate to French: The {topic}", max_tokens=32)),
    (2, _article("Summarize this article.\n\n{place} -- {actor}")),
    (1, _article("News from {place} on {topic}: {actor}", "\n\n{digest}")),
    (2, _article("From an encyclopedia, on {topic} in {place}:\n\nThe", "\n\n{digest}")),
]


def draw_task(rng: random.Random, vocabulary: list[str]) -> Task:
    """`vocabulary` holds the tokenizer's whole words, in its own order."""
    weights, tasks = zip(*_WEIGHTED_TASKS, strict=True)
    task = rng.choices(tasks, weights)[0]
    topic = max(rng.choices(vocabulary, k=3), key=len)
    words = {name: rng.choice(each.split("|")).format(topic=topic) for name, each in _WORDS.items()}
    words.update(topic=topic, number=str(rng.choice([rng.randint(2, 20), 5 * rng.randint(2, 60)])))
    # Half of the words come from the common end of the vocabulary.
    phrase = [
        rng.choice(rng.choice([vocabulary, vocabulary[:1500]])) for _ in range(rng.randint(3, 12))
    ]
    words["phrase"] = "".join(f" {word}" for word in phrase) + rng.choice(["", "", ",", ".", "\n"])
    return replace(task, opening=task.opening.format(**words), closing=task.closing.format(**words))


_FOLLOW_UPS = [
    Task("Go back to my first question.", max_tokens=24),
    Task("Summarize our conversation so far.", min_tokens=0, max_tokens=4),
    Task("Rewrite your last answer, but", max_tokens=16),
    Task("Earlier you mentioned", max_tokens=32),
]


def draw_next_task(rng: random.Random, vocabulary: list[str]) -> Task:
    """A later turn refers back or changes the subject, so far text is sometimes of use."""
    task = draw_task(rng, vocabulary)
    return rng.choice(_FOLLOW_UPS) if task.bare or rng.random() < 0.2 else task
