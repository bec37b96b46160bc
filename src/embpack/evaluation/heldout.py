"""Model-written text that no calibration sees, for figures that need no file from the user."""

PASSAGES = (
    # Encyclopedic English
    "A tide mill is a water mill driven by the rise and fall of the sea. A dam with a sluice is "
    "built across an inlet; the gate opens as the tide comes in and closes by itself when the "
    "water begins to fall. Once the level outside is low enough, the stored water is released to "
    "turn a wheel. Such mills were common on the Atlantic coast of Europe until the 19th century, "
    "when steam engines replaced most of them.",
    # A story
    'It had rained since noon, and Marta was the last one left in the shop. "We\'re closed," she '
    "called, without looking up from the till. The man at the door did not move. He was holding a "
    "violin case against his chest, as if it were a child, and water ran from his sleeves onto the "
    'mat. "I know," he said. "Your father told me to come after dark." Her father had been dead '
    "for six years.",
    # Code
    "def merge_intervals(intervals):\n"
    '    """Return the intervals sorted, with overlapping ones joined."""\n'
    "    merged = []\n"
    "    for start, end in sorted(intervals):\n"
    "        if merged and start <= merged[-1][1]:\n"
    "            merged[-1][1] = max(merged[-1][1], end)\n"
    "        else:\n"
    "            merged.append([start, end])\n"
    "    return merged\n",
    # A question with figures
    "Question: A train leaves at 9:40 and covers 180 km at 72 km/h. When does it arrive?\n"
    "Answer: The trip takes 180 / 72 = 2.5 hours, so the train arrives at 12:10. If you need to "
    "change platforms, allow another ten minutes.",
    # German and Spanish
    "Am Samstag bleibt die Bibliothek wegen Bauarbeiten geschlossen. Ausgeliehene Bücher können "
    "bis Montag ohne Gebühr zurückgegeben werden.",
    "Mi abuela siempre decía que el pan sabe mejor al día siguiente, pero en su casa nunca quedaba "
    "nada para comprobarlo.",
    # Russian and Chinese
    "Зимой река замерзает, и жители деревни ходят в город по льду.",
    "这座小城每年春天都会举办茶叶节，吸引许多外地游客。",
)

SENTENCES = (
    *PASSAGES,
    "A boy is teaching his dog to catch a ball.",
    "How do I reset the password of my router?",
    "Shares fell 3% after the company cut its forecast.",
    "The soup needs more salt and another ten minutes on the stove.",
    "Side effects include headache, nausea and dry mouth.",
    "waterproof hiking boots size 42",
    "The tenant shall give two months' notice in writing.",
    "Le musée est gratuit le premier dimanche du mois.",
    "Il treno per Napoli parte dal binario sette.",
    "明日の会議は午後三時に始まります。",
    "يفتح السوق أبوابه في الصباح الباكر.",
    "आज शाम को बारिश होने की संभावना है।",
)
