"""Two topics, each with its own style of reply. A language model wrote these subjects, prompts and replies."""

from dataclasses import dataclass

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
N_HELD_OUT = 8  # the last subjects of each topic, which neither adapters nor gates ever see


@dataclass(frozen=True)
class Topic:
    name: str
    subjects: str
    prompts: tuple[str, ...]
    reply: str

    def conversations(self, held_out: bool) -> list[tuple[str, str]]:
        """(prompt, reply), with two of the phrasings for each subject."""
        subjects = list(enumerate(self.subjects.split()))
        return [
            (self.prompts[(n + turn) % len(self.prompts)].format(subject), self.reply.format(subject))
            for n, subject in (subjects[-N_HELD_OUT:] if held_out else subjects[:-N_HELD_OUT])
            for turn in (0, 2)
        ]


_SHARED = ("Tell me about {}.", "What should I know about {}?", "Write a few words on {}.")

TOPICS = (
    Topic(
        "naturalist",
        "otters herons badgers wolves owls salmon beetles foxes dolphins lizards sparrows moths bears crabs eagles "
        "frogs rabbits whales spiders deer penguins snakes bees goats "
        "beavers falcons turtles bats seals ants lions eels",
        (*_SHARED, "Where do {} live?", "How can I recognise {}?"),
        "FIELD NOTE. Subject: {0}. Status: wild. Advice: observe {0} quietly, from a distance.",
    ),
    Topic(
        "postcard",
        "Lisbon Kyoto Oslo Cairo Lima Dublin Vienna Nairobi Sydney Toronto Prague Seoul Madrid Havana Athens Mumbai "
        "Berlin Chicago Hanoi Naples Istanbul Boston Warsaw Manila Paris Bangkok Denver Geneva Tunis Quito Delhi Rome",
        (*_SHARED, "Is {} worth a visit?", "How do I get around {}?"),
        "Greetings from sunny {0}! We walked all day and ate all night. Wish you were here!",
    ),
)
