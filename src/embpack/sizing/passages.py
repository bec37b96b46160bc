"""Model-written text that the size search tunes on. It shares nothing with the held-out text."""

PASSAGES = (
    "The Eurasian wryneck is a small brown woodpecker that breeds in open woodland and orchards. "
    "Unlike its relatives it does not dig its own nest, and it feeds on the ground, almost "
    "entirely on ants. When threatened, it twists its neck and hisses, a display that gave the "
    "bird its English name. Northern populations spend the winter in Africa, south of the Sahara.",
    'Tobias counted the sheep twice and got two different answers. "Again," said his aunt, who had '
    "not taken her eyes off the hill. The fog was coming down fast now, and somewhere inside it a "
    "bell was ringing that belonged to none of their animals. He wiped his hands on his coat and "
    "began once more, very slowly, from the gate.",
    "async function fetchJson(url, retries = 3) {\n"
    "  for (let attempt = 0; attempt < retries; attempt++) {\n"
    "    const response = await fetch(url);\n"
    "    if (response.ok) return response.json();\n"
    "  }\n"
    "  throw new Error(`Could not load ${url}`);\n"
    "}\n",
    "The council voted 7-2 on Tuesday to raise parking fees by $1.50 an hour, starting in March. "
    "Shop owners said the change would drive customers to the mall, but officials expect it to pay "
    "for two new bus routes by 2029.",
    "Nous avons raté le dernier bateau, alors le gardien du phare nous a prêté des couvertures et "
    "préparé une soupe de poisson.",
    "Wer den Antrag nach dem Stichtag einreicht, erhält die Förderung erst im folgenden Jahr.",
    "Поезд опоздал на два часа, но никто из пассажиров не удивился.",
    "他把钥匙忘在办公室里，只好在门口等妻子下班回家。",
)
