"""Writes tickets.csv: 800 generated support tickets, each with the team that handles it and its priority."""

import csv
import random

FAULTS = {
    "billing": [
        "I was charged twice for my {item}",
        "the invoice for the {item} shows the wrong amount",
        "my refund for the {item} has not come",
        "my card was declined when I paid for the {item}",
        "the discount was not taken off the price of the {item}",
    ],
    "shipping": [
        "the parcel with my {item} never arrived",
        "the tracking page for my {item} has not moved for days",
        "the courier left my {item} at the wrong address",
        "I need another delivery date for the {item}",
        "the box of my {item} was crushed on the way",
    ],
    "technical": [
        "the app crashes when I connect my {item}",
        "my {item} does not turn on after the update",
        "the {item} shows an error code and restarts",
        "the {item} keeps losing its wifi signal",
        "the driver for my {item} fails to install",
    ],
    "account": [
        "I forgot my password and cannot register the {item}",
        "please change the email on the profile that I used for the {item}",
        "my login was locked after I ordered the {item}",
        "I never got the code to sign in and see my {item}",
        "please delete my data now that I sold the {item}",
    ],
}
ITEMS = ["printer", "router", "camera", "speaker", "tablet", "monitor", "watch", "keyboard", "lamp", "scanner"]
SUBJECTS = ["Problem with my {item}", "Question", "Help needed", "About order {order}", "My {item}"]
OPENINGS = ["Hello,", "Hi there,", "Good morning,", "Dear support,", "Sorry to bother you, but"]
ENDINGS = {
    "high": ["This is urgent.", "I need this fixed today.", "Please hurry."],
    "low": ["There is no rush.", "Any time next week is fine.", "Thanks in advance."],
}

rng = random.Random(0)
with open("tickets.csv", "w", newline="", encoding="utf-8") as file:
    table = csv.writer(file)
    table.writerow(["subject", "body", "team", "priority"])
    for team in rng.choices(list(FAULTS), weights=[4, 3, 2, 1], k=800):
        priority, details = rng.choice(list(ENDINGS)), {"item": rng.choice(ITEMS), "order": rng.randrange(1000, 9999)}
        body = f"{rng.choice(OPENINGS)} {rng.choice(FAULTS[team])}. {rng.choice(ENDINGS[priority])}"
        table.writerow([rng.choice(SUBJECTS).format(**details), body.format(**details), team, priority])
