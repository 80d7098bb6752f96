NAMES = [f"train/value_{index}" for index in range(10)]


def scalars(step: int) -> dict[str, float]:
    return {name: index + 1 / (step + 3) for index, name in enumerate(NAMES)}
