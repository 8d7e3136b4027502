def reward(completions, **_):
    return [float(text[:1].islower()) for text in completions]
